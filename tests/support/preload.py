"""What the fork server imports, once for all the processes that it starts. Nothing else imports this."""

import atexit
import gc
import importlib
import pkgutil

import lehr
from tests.support.files import stop_waiting_for_the_disk

SLOW_TO_IMPORT = ["pytest", "tensorboardX", "torch._dynamo", "torch._inductor.compile_fx"]
LEFT_OUT = ("__main__", "triton", "harness.")

for name in [*SLOW_TO_IMPORT, "tests.support.ranks", "tests.support.workspace"]:
    importlib.import_module(name)
for module in pkgutil.walk_packages(lehr.__path__, "lehr."):
    if not any(word in module.name for word in LEFT_OUT):
        importlib.import_module(module.name)

stop_waiting_for_the_disk()
gc.freeze()  # else each fork's first collection writes to, and so copies, every page of these modules
atexit.register(gc.unfreeze)  # else Triton reports its objects as leaked
