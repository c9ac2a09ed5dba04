//! Get-feature and set-feature commands.

use enara_defs::admin::{Command, FeatureCommand, Status};
use enara_defs::aenq::Groups;
use enara_defs::feature::{
    AenqConfig, DeviceAttributes, DriverFeatures, FeatureId, Features, FragmentBypass, HeaderPlace,
    HostAttributes, HostPage, Llq, LlqFlags, Moderation, Mtu, Offloads, OldQueueLimits,
    QueueLimits, Stride, Timestamps,
};
use enara_defs::io::DESCRIPTOR_BYTES;

use super::Device;
use super::clock::HardwareClock;
use super::context::{AdminResult, Context};
use super::feature_request::{FeatureRequest, not_offered};
use super::llq_format::LlqFormat;
use crate::LlqProfile;

const MIN_MTU: u32 = 128;

impl Device {
    pub(super) fn get_feature(&mut self, command: &Command) -> AdminResult {
        let (cx, state) = (&mut self.cx, &mut self.state);
        let request = FeatureRequest::new(cx, command)?;
        let (profile, version) = (&cx.options.profile, request.command.version.min(1));
        match request.command.id {
            FeatureId::DEVICE_ATTRIBUTES => cx.reply(cx.attributes()),
            FeatureId::OLD_QUEUE_LIMITS => cx.reply(cx.old_queue_limits()),
            FeatureId::QUEUE_LIMITS if version == 0 => cx.reply(QueueLimits::default()),
            FeatureId::QUEUE_LIMITS => cx.reply(cx.queue_limits()),
            FeatureId::HINTS => cx.reply(profile.hints.unwrap_or_default()),
            FeatureId::LLQ => {
                let offer = profile.llq.as_ref().map(|llq| llq.offer(profile.queues, version));
                cx.reply(offer.unwrap_or_default())
            }
            FeatureId::OFFLOADS => {
                let rx = profile.rx_offloads;
                cx.reply(Offloads { tx: cx.tx_offloads(), rx, rx_enabled: rx })
            }
            FeatureId::RSS_FUNCTION => state.rss.get_function(cx, &request),
            FeatureId::RSS_INPUT => state.rss.get_input(cx, &request),
            FeatureId::RSS_TABLE => state.rss.get_table(cx, &request),
            FeatureId::MODERATION => cx.reply(Moderation {
                unit_us: profile.moderation_unit_us.unwrap_or(0),
                reserved: 0,
            }),
            FeatureId::AENQ => cx
                .reply(AenqConfig { supported: profile.event_groups, enabled: state.aenq.enabled }),
            FeatureId::PHC => HardwareClock::get(cx),
            FeatureId::TIMESTAMPS => {
                let [tx, rx] =
                    [profile.tx_timestamps, profile.rx_timestamps].map(|on| version * u8::from(on));
                cx.reply(Timestamps { version, tx, rx })
            }
            id => Err(not_offered(cx, id)),
        }
    }

    pub(super) fn set_feature(&mut self, command: &Command) -> AdminResult {
        let (cx, state) = (&mut self.cx, &mut self.state);
        let request = FeatureRequest::new(cx, command)?;
        let command = &request.command;
        if cx.options.profile.refused_features.contains(&command.id) {
            return cx.refuse(command);
        }
        let has_queues = state.queues.rx.iter().any(Option::is_some);
        match command.id {
            FeatureId::HOST_ATTRIBUTES => cx.set_host_attributes(command.body()),
            FeatureId::LLQ => cx.set_llq(command.body()),
            FeatureId::MTU => cx.set_mtu(command.body()),
            FeatureId::TIMESTAMPS => {
                advise!(cx.log, !has_queues, NoPrecedent, "timestamps are set after a queue");
                cx.set_timestamps(command.body())
            }
            FeatureId::FRAGMENT_BYPASS => cx.set_fragment_bypass(command.body(), has_queues),
            FeatureId::RSS_FUNCTION => state.rss.set_function(cx, &request),
            FeatureId::RSS_INPUT => state.rss.set_input(cx, &request),
            FeatureId::RSS_TABLE => state.rss.set_table(cx, &request, &state.queues),
            FeatureId::STEERING => state.rules.set(cx, &request),
            FeatureId::PHC => {
                advise!(cx.log, !has_queues, NoPrecedent, "the clock is set up after a queue");
                state.clock.set(cx, command.body())
            }
            FeatureId::AENQ => {
                let groups = command.body::<AenqConfig>().enabled;
                let offered = cx.options.profile.event_groups.contains(groups);
                require!(cx.log, offered, NotOffered, "{groups:?}");
                let usual = !groups.contains(Groups::REFRESH_CAPABILITIES);
                advise!(cx.log, usual, NoPrecedent, "refresh-capabilities is enabled");
                state.aenq.enable(cx, groups);
                cx.reply(())
            }
            id => Err(not_offered(cx, id)),
        }
    }
}

impl Context {
    /// The offered features. Some appear only once the host page has declared them.
    pub fn features(&self) -> Features {
        let profile = &self.options.profile;
        let settable_key = !profile.hash_functions.is_empty();
        let moderation = profile.moderation_unit_us.is_some();
        let optional = [
            (FeatureId::OLD_QUEUE_LIMITS, profile.old_queue_limits),
            (FeatureId::QUEUE_LIMITS, !profile.old_queue_limits),
            (FeatureId::HINTS, profile.hints.is_some()),
            (FeatureId::LLQ, profile.llq.is_some()),
            (FeatureId::FRAGMENT_BYPASS, profile.fragment_bypass),
            (FeatureId::RSS_FUNCTION, settable_key && self.declared(DriverFeatures::RSS_KEY)),
            (FeatureId::RSS_INPUT, profile.hash_input),
            (FeatureId::MODERATION, moderation && self.declared(DriverFeatures::MODERATION)),
            (FeatureId::PHC, profile.clock && self.declared(DriverFeatures::PHC)),
            (FeatureId::STEERING, profile.steering_slots != 0),
            (FeatureId::TIMESTAMPS, profile.rx_timestamps || profile.tx_timestamps),
        ];
        let always = [
            FeatureId::DEVICE_ATTRIBUTES,
            FeatureId::OFFLOADS,
            FeatureId::RSS_TABLE,
            FeatureId::MTU,
            FeatureId::AENQ,
            FeatureId::HOST_ATTRIBUTES,
        ];
        optional.into_iter().filter_map(|(id, on)| on.then_some(id)).chain(always).collect()
    }

    fn attributes(&self) -> DeviceAttributes {
        let profile = &self.options.profile;
        DeviceAttributes {
            implementation: 1,
            version: 1,
            features: self.features(),
            capabilities: profile.capabilities,
            physical_address_bits: profile.dma_bits.into(),
            virtual_address_bits: profile.dma_bits.into(),
            mac: self.mac(),
            steering_slots: profile.steering_slots,
            max_mtu: profile.max_mtu,
        }
    }

    fn queue_limits(&self) -> QueueLimits {
        let profile = &self.options.profile;
        let queues = profile.queues.into();
        QueueLimits {
            version: 1,
            reserved: [0; 3],
            tx_sqs: queues,
            tx_cqs: queues,
            rx_sqs: queues,
            rx_cqs: queues,
            tx_sq_depth: profile.tx_depth.into(),
            tx_cq_depth: profile.tx_depth.into(),
            rx_sq_depth: profile.rx_depth.into(),
            rx_cq_depth: profile.rx_depth.into(),
            tx_header_bytes: profile.tx_header_bytes.into(),
            tx_descriptors: profile.tx_descriptors,
            rx_descriptors: profile.rx_descriptors,
        }
    }

    fn old_queue_limits(&self) -> OldQueueLimits {
        let limits = self.queue_limits();
        let depth = limits.tx_sq_depth.min(limits.rx_sq_depth);
        OldQueueLimits {
            sqs: limits.tx_sqs,
            sq_depth: depth,
            cqs: limits.tx_cqs,
            cq_depth: depth,
            tx_header_bytes: limits.tx_header_bytes,
            tx_descriptors: limits.tx_descriptors,
            rx_descriptors: limits.rx_descriptors,
            ..OldQueueLimits::default()
        }
    }

    fn set_host_attributes(&mut self, attributes: HostAttributes) -> AdminResult {
        let mut area = |address: u64, len: usize| {
            let mapped = (address != 0).then(|| self.dma.check(&mut self.log, address, len));
            mapped.transpose().map(|mapped| mapped.map(|()| address..address + len as u64))
        };
        let host_page = area(attributes.host_page.get(), HostPage::LEN)?;
        let debug_area = area(attributes.debug_area.get(), attributes.debug_area_len as usize)?;
        let page = match &host_page {
            Some(page) => self.dma.load(&mut self.log, page.start)?,
            None => HostPage::default(),
        };
        let settings = &mut self.settings;
        settings.host_page = host_page;
        settings.debug_area = debug_area;
        settings.driver_major = page.driver_major;
        settings.driver_features = page.driver_features;
        self.reply(())
    }

    fn refuse(&mut self, command: &FeatureCommand) -> AdminResult {
        match command.id {
            FeatureId::RSS_FUNCTION | FeatureId::RSS_TABLE => Err(Status::UNSUPPORTED),
            // The host page still takes effect, or no queue could be created.
            FeatureId::HOST_ATTRIBUTES => {
                self.set_host_attributes(command.body()).and(Err(Status::UNKNOWN_ERROR))
            }
            _ => Err(Status::UNKNOWN_ERROR),
        }
    }

    fn set_mtu(&mut self, Mtu { mtu }: Mtu) -> AdminResult {
        let allowed = MIN_MTU..=self.options.profile.max_mtu;
        require!(self.log, allowed.contains(&mtu), BadParameter, "MTU {mtu} is not in {allowed:?}");
        self.settings.mtu = mtu;
        self.reply(())
    }

    fn set_timestamps(&mut self, wanted: Timestamps) -> AdminResult {
        let profile = &self.options.profile;
        let offered =
            wanted.tx <= profile.tx_timestamps.into() && wanted.rx <= profile.rx_timestamps.into();
        require!(self.log, offered, BadParameter, "{wanted:?}");
        self.settings.tx_timestamps = wanted.tx == 1;
        self.settings.rx_timestamps = wanted.rx == 1;
        self.reply(())
    }

    fn set_fragment_bypass(&mut self, bypass: FragmentBypass, has_queues: bool) -> AdminResult {
        require!(self.log, bypass.enable <= 1, BadParameter, "{bypass:?}");
        advise!(self.log, bypass.reserved == [0; 3], ReservedBits, "{bypass:?}");
        let usual = bypass.enable == 1 && has_queues;
        advise!(
            self.log,
            usual,
            NoPrecedent,
            "the fragment bypass is ended, or precedes the queues"
        );
        self.settings.fragment_bypass = bypass.enable == 1;
        self.reply(())
    }

    fn set_llq(&mut self, choice: Llq) -> AdminResult {
        let format = self.options.profile.llq.as_ref().and_then(|llq| llq.format(&choice));
        require!(self.log, format.is_some(), BadParameter, "not one of each on offer: {choice:?}");
        self.settings.llq = format;
        self.reply(())
    }
}

impl LlqProfile {
    fn offer(&self, queues: u16, version: u8) -> Llq {
        let mut flags = LlqFlags::empty();
        flags.set(LlqFlags::NO_META_CACHING, self.meta_on_every_packet);
        flags.set(LlqFlags::BURST_LIMIT, self.burst_bytes.is_some());
        Llq {
            queues: queues.into(),
            depth: self.depth.into(),
            header_places: HeaderPlace::INLINE,
            entry_sizes: self.entry_sizes,
            descriptors_before_header_choices: self.descriptors_before_header,
            strides: self.strides,
            version,
            recommended_entry_size: self.recommended.bits() as u8,
            wide_depth: if version == 0 { 0 } else { self.wide_depth },
            flags,
            burst_bytes: self.burst_bytes.unwrap_or(0),
            ..Llq::default()
        }
    }

    /// The format that a driver chose, if it is offered.
    fn format(&self, choice: &Llq) -> Option<LlqFormat> {
        let one_of = |chosen: u16, offered: u16| chosen.is_power_of_two() && chosen & offered != 0;
        let entry_bytes = choice.entry_size.bytes()?;
        let before_header = usize::from(choice.descriptors_before_header);
        let offered = choice.header_place == HeaderPlace::INLINE
            && self.entry_sizes.contains(choice.entry_size)
            && one_of(choice.descriptors_before_header, self.descriptors_before_header)
            && one_of(choice.stride.bits(), self.strides.bits())
            && before_header * DESCRIPTOR_BYTES < entry_bytes;
        offered.then_some(LlqFormat {
            entry_bytes,
            before_header,
            per_entry: if choice.stride == Stride::SINGLE {
                1
            } else {
                entry_bytes / DESCRIPTOR_BYTES
            },
            max_depth: self.depth_for(entry_bytes),
            queue_bytes: self.queue_bytes(),
            needs_meta: self.meta_on_every_packet,
            burst: self.burst_bytes.map_or(u16::MAX, |bytes| bytes / entry_bytes as u16),
        })
    }
}
