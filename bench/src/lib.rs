//! Load tests for floodway, and comparisons with its peers.
