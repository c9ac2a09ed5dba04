//! Counts the frames that a replay skips, by cause.

use std::mem::discriminant;

use super::rewrite::NotIp;
use crate::pcap::frame::Unfit;

#[derive(Debug, thiserror::Error)]
pub enum Skip {
    #[error(transparent)]
    Unfit(#[from] Unfit),
    #[error("the file is cut off there: copy it again")]
    CutOff,
    #[error("{0}: --unchanged sends such frames")]
    NotIp(#[from] NotIp),
    #[error("it has no Ethernet header, and no EtherType fits it")]
    NoEtherType,
}

impl Skip {
    /// Whether it stops a run that lacks `--skip-unfit`.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Unfit(_) | Self::CutOff)
    }

    fn has_cause_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Unfit(this), Self::Unfit(other)) => discriminant(this) == discriminant(other),
            (Self::NotIp(this), Self::NotIp(other)) => this == other,
            _ => discriminant(self) == discriminant(other),
        }
    }
}

#[derive(Default)]
pub struct Skipped {
    causes: Vec<Cause>,
}

struct Cause {
    first_number: u64,
    first: Skip,
    count: u64,
}

impl Skipped {
    pub fn add(&mut self, number: u64, skip: Skip) {
        tracing::info!("skipped frame {number}: {skip}");
        match self.causes.iter_mut().find(|cause| cause.first.has_cause_of(&skip)) {
            Some(cause) => cause.count += 1,
            None => self.causes.push(Cause { first_number: number, first: skip, count: 1 }),
        }
    }

    pub fn total(&self) -> u64 {
        self.causes.iter().map(|cause| cause.count).sum()
    }

    pub fn warn(&self) {
        for Cause { first_number, first, count } in &self.causes {
            tracing::warn!("skipped {count} like frame {first_number}: {first}");
        }
    }
}
