//! The decisions that keep a VM inside its DRAM.
