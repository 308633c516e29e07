//! Why a simulation gave no outcome.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Scenario(String),
    #[error("with seed {seed}, at {time_s:.3} s, an invariant failed: {invariant}")]
    Violation { seed: u64, time_s: f64, invariant: &'static str },
    #[error("{0}")]
    Unattainable(String),
    #[error(transparent)]
    Node(#[from] dsec_sdk::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
