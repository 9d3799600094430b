//! A kernel-bypass gateway that lets urgent messages through any flood.
