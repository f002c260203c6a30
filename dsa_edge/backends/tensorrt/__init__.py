"""TensorRT: the plugins, the engine and its record, and the back end. Only API that 10.3 has."""
