//! floodway's XDP program and its loader.
