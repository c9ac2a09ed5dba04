//! The features that the device reports. They are untrusted until `plan` has checked them.

use enara_base::{Error, fail};
use enara_defs::Layout;
use enara_defs::feature::{
    AenqConfig, DeviceAttributes, FeatureId, Hints, Llq, Moderation, Offloads, OldQueueLimits, Phc,
    QueueLimits, RssFunction, RssTable, Timestamps,
};

use super::device::{Device, optional};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DeviceFeatures {
    pub attributes: DeviceAttributes,
    pub limits: QueueLimits,
    pub offloads: Offloads,
    pub hints: Hints,
    pub events: Option<AenqConfig>,
    pub llq: Option<Llq>,
    pub rss_table: Option<RssTable>,
    pub rss_function: Option<RssFunction>,
    pub moderation: Option<Moderation>,
    pub clock: Option<Phc>,
    pub rx_timestamps: bool,
    pub tx_timestamps: bool,
}

impl DeviceFeatures {
    pub fn read(device: &mut Device) -> Result<Self, Error> {
        let attributes: DeviceAttributes = device.get(FeatureId::DEVICE_ATTRIBUTES)?;
        let mut reader = FeatureReader { device, attributes };
        let timestamps = reader.get::<Timestamps>(FeatureId::TIMESTAMPS)?;
        Ok(Self {
            attributes,
            limits: reader.limits()?,
            offloads: reader.get(FeatureId::OFFLOADS)?.unwrap_or_default(),
            hints: reader.get(FeatureId::HINTS)?.unwrap_or_default(),
            events: reader.get(FeatureId::AENQ)?,
            llq: reader.get::<Llq>(FeatureId::LLQ)?.filter(|llq| llq.queues > 0),
            rss_table: reader.get(FeatureId::RSS_TABLE)?,
            rss_function: reader.get(FeatureId::RSS_FUNCTION)?,
            moderation: reader.get(FeatureId::MODERATION)?,
            clock: reader.get::<Phc>(FeatureId::PHC)?.filter(|clock| clock.version == 0),
            rx_timestamps: timestamps.is_some_and(|timestamps| timestamps.rx == 1),
            tx_timestamps: timestamps.is_some_and(|timestamps| timestamps.tx == 1),
        })
    }

    pub fn has(&self, id: FeatureId) -> bool {
        self.attributes.features.contains(id)
    }

    pub fn steering_slots(&self) -> usize {
        if self.has(FeatureId::STEERING) { self.attributes.steering_slots.into() } else { 0 }
    }
}

struct FeatureReader<'a> {
    device: &'a mut Device,
    attributes: DeviceAttributes,
}

impl FeatureReader<'_> {
    /// Asks only for what is in the bitmap.
    fn get<T: Layout>(&mut self, id: FeatureId) -> Result<Option<T>, Error> {
        if self.attributes.features.contains(id) { optional(self.device.get(id)) } else { Ok(None) }
    }

    fn limits(&mut self) -> Result<QueueLimits, Error> {
        if let Some(limits) =
            self.get::<QueueLimits>(FeatureId::QUEUE_LIMITS)?.filter(|limits| limits.version == 1)
        {
            return Ok(limits);
        }
        let Some(old) = self.get::<OldQueueLimits>(FeatureId::OLD_QUEUE_LIMITS)? else {
            fail!(
                Device,
                "the device does not say how many queues it has: run `enara selftest` and report it"
            );
        };
        Ok(QueueLimits {
            tx_sqs: old.sqs,
            tx_cqs: old.cqs,
            rx_sqs: old.sqs,
            rx_cqs: old.cqs,
            tx_sq_depth: old.sq_depth,
            tx_cq_depth: old.cq_depth,
            rx_sq_depth: old.sq_depth,
            rx_cq_depth: old.cq_depth,
            tx_header_bytes: old.tx_header_bytes,
            tx_descriptors: old.tx_descriptors,
            rx_descriptors: old.rx_descriptors,
            ..QueueLimits::default()
        })
    }
}
