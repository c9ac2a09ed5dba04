//! Configures and builds a [`Model`].

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crate::bus_state::BusState;
use crate::simulation::{Clock, Node, SharedSimulation};
use crate::wire::FarEnd;
use crate::{Allowances, Device, FrameQueue, Level, Model, Options, Profile, Quirks, Wire};

/// Builds a [`Model`]. The default is a strict `nitro-v4` in real time, wired to a reflector.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    options: Options,
    wire: Wire,
    virtual_time: bool,
    mapped_doorbells: bool,
    lossless: bool,
}

impl Model {
    /// Starts configuring a model.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// What the device advertises.
    pub fn profile(mut self, profile: Profile) -> Self {
        self.options.profile = profile;
        self
    }

    /// Which rules are checked. Stock drivers need [`Level::Required`].
    pub fn level(mut self, level: Level) -> Self {
        self.options.level = level;
        self
    }

    /// The device's MAC address.
    pub fn mac(mut self, mac: [u8; 6]) -> Self {
        self.options.mac = mac;
        self
    }

    /// The seed for every random choice.
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = seed;
        self
    }

    /// The quirks to enable: behaviour that is legal but unusual.
    pub fn quirks(mut self, quirks: Quirks) -> Self {
        self.options.quirks = quirks;
        self
    }

    /// Each quirk applies to one in `odds` of its opportunities: 4 by default, and 1 for always.
    pub fn quirk_odds(mut self, odds: u32) -> Self {
        self.options.quirk_odds = odds;
        self
    }

    /// The instance's limits on traffic.
    pub fn allowances(mut self, allowances: Allowances) -> Self {
        self.options.allowances = allowances;
        self
    }

    /// The far end of the wire.
    pub fn wire(self, wire: Wire) -> Self {
        Self { wire, ..self }
    }

    /// A frame that finds too few Rx buffers waits instead of being dropped, as do the frames
    /// behind it.
    pub fn lossless(self) -> Self {
        Self { lossless: true, ..self }
    }

    /// Time advances only in [`Model::advance`] and `Bus::pause`. There is no thread, and the same
    /// calls always give the same results.
    pub fn virtual_time(self) -> Self {
        Self { virtual_time: true, ..self }
    }

    /// I/O doorbells are plain words in memory, as on a card, and packets move only in
    /// [`Model::step`]. The burst limit is then not checked, as doorbells merge, and noise is off.
    pub fn mapped_doorbells(self) -> Self {
        Self { mapped_doorbells: true, ..self }
    }

    /// Powers the device on.
    pub fn build(self) -> io::Result<Model> {
        let shared = Arc::new(SharedSimulation::new(vec![self.clone().node()?], self.clock())?);
        Ok(Model { shared, index: 0 })
    }

    /// Two models, each the far end of the other, on this builder's clock.
    ///
    /// If both have the same MAC address, the second's is incremented.
    pub fn join(self, mut other: Self) -> io::Result<(Model, Model)> {
        if other.options.mac == self.options.mac {
            other.options.mac[5] = other.options.mac[5].wrapping_add(1);
        }
        other.virtual_time = self.virtual_time;
        let nodes = vec![self.clone().wire(Wire::Bench).node()?, other.wire(Wire::Bench).node()?];
        let shared = Arc::new(SharedSimulation::new(nodes, self.clock())?);
        Ok((Model { shared: shared.clone(), index: 0 }, Model { shared, index: 1 }))
    }

    fn clock(&self) -> Clock {
        if self.virtual_time { Clock::Virtual(Duration::ZERO) } else { Clock::Real(Instant::now()) }
    }

    fn node(mut self) -> io::Result<Node> {
        self.options.noise = !self.mapped_doorbells;
        if !self.virtual_time {
            self.options.epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        }
        Ok(Node {
            device: Device::new(self.options)?,
            far_end: FarEnd::open(self.wire)?,
            arrivals: FrameQueue::new(),
            bus: BusState::new(self.mapped_doorbells),
            lossless: self.lossless,
            observer: None,
            interrupt_handler: None,
        })
    }
}
