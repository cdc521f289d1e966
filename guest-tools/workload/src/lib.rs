//! A seeded, self-checking memory workload for guests.
