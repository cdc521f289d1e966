//! The process that backs guest RAM with a compressed store.
