"""Plain `jit` with a sharded batch, for a function that dpjax cannot split."""
