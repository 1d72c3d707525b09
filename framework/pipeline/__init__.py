"""Pipeline parallelism at run time: the stages, the channels between them, and the executor of a schedule."""
