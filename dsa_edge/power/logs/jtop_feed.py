"""Prints jtop's samples as JSON lines: `python jtop_feed.py SOCKET INTERVAL`.

It is a program of its own, since jtop's client can hang, and importing it changes how a process starts others.
"""

import json
import os
import signal
import sys

_PATIENCE_S = 15  # after which an alarm ends a client that hangs


def main(socket: str, interval: float) -> None:
    signal.alarm(_PATIENCE_S)
    try:
        from jtop import jtop, service

        service.JTOP_PIPE = socket
        client = jtop(interval=interval)
        client.start()
        while client.ok():
            signal.alarm(_PATIENCE_S + round(3 * interval))
            rails = dict(client.power.get("rail", {}))
            total = client.power.get("tot", {})
            if "name" in total:  # jtop moves an input rail there. Without a name it is a sum that may count twice
                rails[total["name"]] = total
            watts = {name: rail["power"] / 1e3 for name, rail in rails.items()}
            zones = {name: zone["temp"] for name, zone in client.temperature.items()}
            print(json.dumps({"watts": watts, "temperatures": zones}), flush=True)
    except Exception as error:  # the client raises its own errors, the system's and multiprocessing's
        print(json.dumps({"error": " ".join(str(error).split()) or type(error).__name__}), flush=True)
    os._exit(0)  # its threads may never end


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
