//! An ENA in software, for testing programs without a card.
//!
//! The real driver runs on it, unchanged. It checks everything that the driver does, and can be
//! told to misbehave or break.
//!
//! ```
//! use enara::model::{Fault, Model};
//! use enara::{Config, Port};
//!
//! let model = Model::builder().profile("nitro-v5").virtual_time().build()?;
//! let port = Port::open_model(&model, Config::new())?;
//! model.inject(Fault::ResetRequest);
//! port.tick();
//! assert_eq!(port.stats().device.total_resets, 1);
//! assert!(model.violations().is_empty());
//! # Ok::<(), enara::Error>(())
//! ```

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use enara_model::{Allowances, Quirks, Wire};
pub use enara_model::{Conditions, Fault, Heading, Traffic, UnknownFault};

use crate::{Error, ErrorKind};

/// A device with a wire and a clock. Clones are handles on the same one.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) inner: enara_model::Model,
    is_open: Arc<AtomicBool>,
}

/// A port's sole use of a model. Two drivers on one device would race on their buffers.
pub(crate) struct Claim(Model);

impl Claim {
    pub fn new(model: &Model) -> Result<Self, Error> {
        if model.is_open.swap(true, Ordering::Acquire) {
            let message = "the model is open already: drop its port and that port's queues first";
            return Err(Error::new(ErrorKind::InUse, message));
        }
        Ok(Self(model.clone()))
    }

    pub fn model(&self) -> &Model {
        &self.0
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.is_open.store(false, Ordering::Release);
    }
}

impl Model {
    /// Starts from a `nitro-v4` in real time, whose far end answers ARP and ping and reflects UDP.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// Puts a frame on the wire towards the device.
    pub fn deliver(&self, frame: &[u8]) {
        self.inner.deliver(frame);
    }

    /// The frames that the device has sent since the last call, if it was built to
    /// [keep them](Builder::keep_sent).
    pub fn take_sent(&self) -> Vec<Vec<u8>> {
        self.inner.take_sent()
    }

    /// Shows `observer` each frame on the wire, with its offloads done, in place of any earlier
    /// observer. It runs inside the model, so it must not call the model or its port.
    pub fn observe(&self, observer: impl FnMut(Heading, &[u8]) + Send + 'static) {
        self.inner.on_frame(observer);
    }

    /// Breaks the device now.
    pub fn inject(&self, fault: Fault) {
        self.inner.inject(fault);
    }

    /// Breaks the device once `delay` has passed.
    pub fn inject_after(&self, fault: Fault, delay: Duration) {
        self.inner.inject_at(fault, self.inner.now().saturating_add(delay));
    }

    /// Ends every fault, and cancels those to come.
    pub fn heal(&self) {
        self.inner.heal_all();
    }

    /// Lets `duration` pass: at once in virtual time, and by sleeping in real time.
    pub fn advance(&self, duration: Duration) {
        self.inner.advance(duration);
    }

    /// The rules of the device that a driver has broken, each as its name and what happened.
    pub fn violations(&self) -> Vec<String> {
        self.inner.violations().iter().map(ToString::to_string).collect()
    }

    /// Has `build` make the model that `options` describes, and `open` bring it up. They are what
    /// follows `model:` in a device string. Whatever else `build` makes is handed on.
    pub(crate) fn open_with<R, T>(
        options: &str,
        build: impl FnOnce(Builder) -> Result<(Self, R), Error>,
        open: impl FnOnce(&Self, R) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (mut builder, mut faults) = (Self::builder(), Vec::new());
        for option in options.split(',').map(str::trim).filter(|option| !option.is_empty()) {
            builder = match option.split_once('=').map(|(key, value)| (key.trim(), value.trim())) {
                None => builder.profile(option),
                Some(("tap", name)) => builder.tap(name),
                Some(("fault", fault)) => {
                    faults.push(parse_fault(fault)?);
                    builder
                }
                Some(("pps", rate)) => builder.packet_allowance(parse_allowance(rate)?),
                Some((key, _)) => {
                    return Err(invalid(format!(
                        "a model has no option {key:?}: use tap=NAME, fault=KIND@TIME or pps=NUMBER"
                    )));
                }
            };
        }
        let (model, rest) = build(builder)?;
        // Bring-up starts with a reset, which would end some faults before they were ever seen.
        let (later, now) = faults.into_iter().partition(|(fault, _)| fault.ends_at_reset());
        let inject = |faults: Vec<_>| {
            for (fault, delay) in faults {
                model.inject_after(fault, delay);
            }
        };
        inject(now);
        open(&model, rest).inspect(|_| inject(later))
    }
}

/// For the project's own tests, and not stable.
#[doc(hidden)]
impl From<enara_model::Model> for Model {
    fn from(model: enara_model::Model) -> Self {
        Self { inner: model, is_open: Arc::default() }
    }
}

/// The choices that make a [`Model`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    inner: enara_model::Builder,
    profile: Option<String>,
    allowances: Allowances,
}

impl Builder {
    /// The generation: `no-llq`, `nitro-v3`, `nitro-v4`, `nitro-v5` or `nitro-v6`.
    pub fn profile(self, name: &str) -> Self {
        Self { profile: Some(name.to_owned()), ..self }
    }

    /// The device's MAC address.
    pub fn mac(self, mac: [u8; 6]) -> Self {
        Self { inner: self.inner.mac(mac), ..self }
    }

    /// The wire is the TAP interface of this name, so the kernel is the peer.
    pub fn tap(self, name: &str) -> Self {
        Self { inner: self.inner.wire(Wire::Tap(name.to_owned())), ..self }
    }

    /// The wire has no far end, and sent frames wait for [`Model::take_sent`].
    pub fn keep_sent(self) -> Self {
        Self { inner: self.inner.wire(Wire::Bench), ..self }
    }

    /// A frame that finds the Rx ring empty waits on the wire and is not dropped.
    pub fn lossless(self) -> Self {
        Self { inner: self.inner.lossless(), ..self }
    }

    /// The device does everything odd that a correct one may: late and reordered completions, split
    /// frames, false checksum errors and more. The same seed makes the same choices.
    pub fn misbehave(self, seed: u64) -> Self {
        Self { inner: self.inner.seed(seed).quirks(Quirks::all()), ..self }
    }

    /// Packets beyond this many a second, both ways together, are dropped and counted.
    pub fn packet_allowance(mut self, per_second: u64) -> Self {
        self.allowances.packets = Some(per_second);
        self
    }

    /// Traffic beyond this many bits a second, each way, is dropped and counted.
    pub fn bandwidth_allowance(mut self, bits_per_second: u64) -> Self {
        self.allowances.bits_in = Some(bits_per_second);
        self.allowances.bits_out = Some(bits_per_second);
        self
    }

    /// Outgoing IP fragments beyond this many a second are dropped and counted, unless the port has
    /// the [fragment bypass](crate::Config::fragment_bypass) on.
    pub fn fragment_allowance(mut self, per_second: u64) -> Self {
        self.allowances.fragments = Some(per_second);
        self
    }

    /// Time moves only in [`Model::advance`] and while the driver waits. There is no thread.
    pub fn virtual_time(self) -> Self {
        Self { inner: self.inner.virtual_time(), ..self }
    }

    /// Powers the device on.
    ///
    /// # Errors
    /// If there is no such profile, or the TAP interface cannot be opened.
    pub fn build(self) -> Result<Model, Error> {
        Ok(self.finish()?.build()?.into())
    }

    /// Two models, each the far end of the other, on this builder's clock.
    ///
    /// # Errors
    /// If there is no such profile.
    pub fn join(self, other: Self) -> Result<(Model, Model), Error> {
        let (near, far) = self.finish()?.join(other.finish()?)?;
        Ok((near.into(), far.into()))
    }

    fn finish(self) -> Result<enara_model::Builder, Error> {
        let profile = self.profile.as_deref().map(str::parse).transpose().map_err(invalid)?;
        Ok(self.inner.profile(profile.unwrap_or_default()).allowances(self.allowances))
    }
}

/// Any number of models on a cloud network that delays, loses and reorders, in virtual time. The
/// same seed and the same calls always give the same run.
///
/// ```
/// use std::time::Duration;
/// use enara::model::{Conditions, Model, Vpc};
/// use enara::{Config, Port};
///
/// let mut vpc = Vpc::new(Conditions::new().loss(0.01).flow_cap(5_000_000_000), 1);
/// let near = Port::open_model(&vpc.attach(Model::builder())?, Config::new())?;
/// let far = Port::open_model(&vpc.attach(Model::builder())?, Config::new())?;
/// while vpc.now() < Duration::from_millis(1) {
///     // Poll both ports here.
///     vpc.advance(Duration::from_micros(2));
/// }
/// # Ok::<(), enara::Error>(())
/// ```
#[derive(Debug)]
pub struct Vpc(enara_model::Vpc);

impl Vpc {
    /// A network with no hosts yet.
    pub fn new(conditions: Conditions, seed: u64) -> Self {
        Self(enara_model::Vpc::new(conditions, seed))
    }

    /// Builds a model as a new host. The VPC gives it its wire, its clock and its MAC address.
    ///
    /// # Errors
    /// If there is no such profile.
    pub fn attach(&mut self, builder: Builder) -> Result<Model, Error> {
        Ok(self.0.attach(builder.finish()?)?.into())
    }

    /// Changes the network for frames that are yet to be sent.
    pub fn set_conditions(&mut self, conditions: Conditions) {
        self.0.set(conditions);
    }

    /// Lets `duration` pass for the network and every host, and delivers what has arrived by then.
    pub fn advance(&mut self, duration: Duration) {
        self.0.advance(duration);
    }

    /// The time that has passed in [`Vpc::advance`].
    pub fn now(&self) -> Duration {
        self.0.now()
    }

    /// What has become of the frames so far.
    pub fn traffic(&self) -> Traffic {
        self.0.traffic()
    }
}

fn parse_allowance(text: &str) -> Result<u64, Error> {
    parse_size::parse_size(text.to_ascii_lowercase().trim_end_matches("pps")).map_err(|_| {
        invalid(format!(
            "{text:?} is not a packet allowance: give a whole number, such as pps=100k"
        ))
    })
}

fn parse_fault(text: &str) -> Result<(Fault, Duration), Error> {
    let (kind, time) = text.split_once('@').unwrap_or((text, "0s"));
    let delay = humantime::parse_duration(time.trim()).map_err(|_| {
        invalid(format!("{time:?} is not the time of a fault: give one such as 2s or 500ms"))
    })?;
    Ok((kind.parse().map_err(invalid)?, delay))
}

fn invalid(message: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message.to_string())
}
