//! floodway's swept batches on disk.
