"""Matrix products in the full precision of float32, whatever the user has allowed for their networks.

TF32 keeps 10 bits of each factor and bfloat16 keeps 7, with which a Cholesky factorisation fails or is wrong.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

_BACKENDS = (torch.backends.cuda, torch.backends.mkldnn) if hasattr(torch.backends, "fp32_precision") else ()
# The setting belongs to the process, so the first thread to come in changes it and the last to leave puts it back.
_lock, _undo, _users = threading.Lock(), contextlib.ExitStack(), 0


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Keep float32 products from using TF32 or bfloat16, and leave the setting as it was. It is also a decorator."""
    global _users
    with _lock:
        if not _users:
            _switch_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _undo.close()


def _switch_off() -> None:
    # From torch 2.9 each backend has a setting besides the old one for all, and reading the old one raises if they
    # disagree. So the backends are set first, and put back last, as setting the old one overwrites theirs.
    for backend in (each.matmul for each in _BACKENDS):
        # Reading gives the value in force, which may be inherited. One that was inherited must go on being so.
        in_force, backend.fp32_precision = backend.fp32_precision, "none"
        _undo.callback(setattr, backend, "fp32_precision", "none" if backend.fp32_precision == in_force else in_force)
        backend.fp32_precision = "ieee"
    if (for_all := torch.get_float32_matmul_precision()) != "highest":
        _undo.callback(torch.set_float32_matmul_precision, for_all)
        torch.set_float32_matmul_precision("highest")
