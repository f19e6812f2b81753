"""What the server that forks the ranks imports on a machine without a GPU, so that no rank must."""

import gc
import importlib.util

importlib.import_module("torch.distributed.tensor")  # as the first assert_close does, for seconds
if importlib.util.find_spec("b12x"):
    importlib.import_module("b12x.comm.pcie")
gc.freeze()  # or each rank's first collection would copy all these pages
