//! Seeded mutation fuzzing. FLOODWAY_FUZZ_SECONDS is each target's length (2 by default), FLOODWAY_SEED its seed.

mod config;
mod control;
mod fragments;
mod frames;
mod mutate;
