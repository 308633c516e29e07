//! The distributions that a scenario can name.

use std::f64::consts::{LN_2, LN_10, SQRT_2, TAU};

use fastrand::Rng;

/// How many standard deviations the 99th percentile is above the median.
pub const P99_DEVIATIONS: f64 = 2.326_348;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spread {
    Exponential {
        mean: f64,
    },
    /// With a sigma of 0 it is a constant.
    LogNormal {
        median: f64,
        sigma: f64,
    },
}

impl Default for Spread {
    fn default() -> Self {
        Self::constant(0.0)
    }
}

impl Spread {
    pub fn constant(median: f64) -> Self {
        Self::LogNormal { median, sigma: 0.0 }
    }

    pub fn with_p99(median: f64, p99: f64) -> Self {
        Self::LogNormal { median, sigma: (p99 / median).ln() / P99_DEVIATIONS }
    }

    pub fn median_and_p99(self) -> [f64; 2] {
        match self {
            Self::Exponential { mean } => [mean * LN_2, mean * 2.0 * LN_10],
            Self::LogNormal { median, sigma } => [median, median * (sigma * P99_DEVIATIONS).exp()],
        }
    }

    pub fn draw(self, random: &mut Rng) -> f64 {
        match self {
            Self::Exponential { mean } => -mean * (1.0 - random.f64()).ln(),
            Self::LogNormal { median, sigma: 0.0 } => median,
            Self::LogNormal { median, sigma } => {
                let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (TAU * random.f64()).cos();
                median * (sigma * normal).exp()
            }
        }
    }

    pub fn mean(self) -> f64 {
        match self {
            Self::Exponential { mean } => mean,
            Self::LogNormal { median, sigma } => median * (sigma * sigma / 2.0).exp(),
        }
    }

    /// The share of draws that are above `value`.
    pub fn share_above(self, value: f64) -> f64 {
        match self {
            Self::Exponential { mean } => (-value / mean).exp(),
            Self::LogNormal { median, sigma: 0.0 } => f64::from(median > value),
            // Winitzki's approximation of the error function, which is within 0.001.
            Self::LogNormal { median, sigma } => {
                let x = ((value / median).ln() / (sigma * SQRT_2)).clamp(-10.0, 10.0);
                let exponent = -x * x * (8.0 / TAU + 0.147 * x * x) / (1.0 + 0.147 * x * x);
                (1.0 - (1.0 - exponent.exp()).sqrt().copysign(x)) / 2.0
            }
        }
    }
}
