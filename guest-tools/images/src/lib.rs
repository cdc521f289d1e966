//! Builds and caches guest images.
