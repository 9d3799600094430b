//! Private networks, a load generator and a sink for floodway's tests and benchmarks.
