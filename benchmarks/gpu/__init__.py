"""Steps on GPUs: modelled without one, and measured where there is one."""
