"""The private names of Dynamo. Importing them takes over a second, so a warm start must not."""

from typing import Any

import torch

from fusee._core.internals.support import attribute, required

with required():
    from torch._dynamo import OptimizedModule as OptimizedModule
    from torch._dynamo import config as _config
    from torch._dynamo.convert_frame import compile_lock as compile_lock
    from torch._dynamo.source import ConstantSource as ConstantSource

    dynamo_config: Any = _config
    for _name in ("suppress_errors", "skip_nnmodule_hook_guards", "recompile_limit", "accumulated_recompile_limit"):
        attribute(dynamo_config, _name)
    # None unless `module.compile()` was called.
    compiled_call_of = attribute(torch.nn.Module, "_compiled_call_impl")
