//! Makes the cells in which function calls run.
