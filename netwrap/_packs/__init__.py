"""Many fits as one."""
