"""CUDA and the CPU behind one interface, `graphlife.core.device.Device`."""
