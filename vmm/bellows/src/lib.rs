//! A memory manager that keeps each VM inside the DRAM it bought.
