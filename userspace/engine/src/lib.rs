//! floodway's pool, chains, rules, thresholds, arbiter, pace and account.

pub mod batch;
