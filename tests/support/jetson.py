"""A simulated Jetson's files, in a folder."""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def jetson(root, module="p3767-0005-super", release="R36 (release), REVISION: 4.3"):
    files = {
        "proc/device-tree/compatible": f"nvidia,p3768-0000+{module}\0nvidia,{module[:10]}\0nvidia,tegra234\0",
        "proc/device-tree/model": "NVIDIA Jetson Developer Kit\0",
        "etc/nv_tegra_release": f"# {release}, GCID: 1, BOARD: generic, EABI: aarch64\n",
        "dev/nvmap": "",
    }
    return write(root, files)
