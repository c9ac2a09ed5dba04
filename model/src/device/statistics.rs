//! Counts frames against the allowances, and answers the statistics command.

use enara_defs::admin::Status;
use enara_defs::feature::Capabilities;
use enara_defs::stats::{Eni, Express, ExpressMode, GetStats, Metrics, StatsType};
use zerocopy::IntoBytes;

use super::context::{AdminResult, Context};
use crate::Fault;
use crate::net::{self, Ip};

/// The model tracks no connections, so this many are always available.
const CONNECTIONS_AVAILABLE: u64 = 1 << 17;

impl Context {
    /// Puts a frame on the wire, unless the link is down or an allowance is exceeded.
    pub fn send(&mut self, frame: &[u8]) {
        let (meter, now, limits) = (&mut self.meter, self.now, self.options.allowances);
        let eni = &mut meter.eni;
        let fragments = limits.fragments.filter(|_| {
            !self.settings.fragment_bypass
                && Ip::parse(frame).is_some_and(|ip| ip.fragment.is_some())
        });
        let sent = !self.faults.has(Fault::LinkDown)
            && (fragments.is_none()
                || meter.fragments.admit_packet(now, fragments, &mut eni.packet_rate))
            && meter.packets.admit_packet(now, limits.packets, &mut eni.packet_rate)
            && meter.bits_out.admit_bits(now, limits.bits_out, frame, &mut eni.bandwidth_out)
            && self.sent.push(frame).is_some();
        if sent {
            meter.basic.tx_packets += 1;
            meter.basic.tx_bytes += frame.len() as u64;
            meter.express_sent += u64::from(uses_ena_express(self.options.profile.express, frame));
        } else {
            meter.basic.tx_drops += 1;
        }
    }

    /// Counts an arriving frame. Returns whether it is within the allowances.
    pub fn admit(&mut self, frame: &[u8]) -> bool {
        let (meter, now, limits) = (&mut self.meter, self.now, self.options.allowances);
        let eni = &mut meter.eni;
        let admitted = meter.packets.admit_packet(now, limits.packets, &mut eni.packet_rate)
            && meter.bits_in.admit_bits(now, limits.bits_in, frame, &mut eni.bandwidth_in);
        if admitted {
            meter.basic.rx_packets += 1;
            meter.basic.rx_bytes += frame.len() as u64;
            meter.express_received +=
                u64::from(uses_ena_express(self.options.profile.express, frame));
        }
        admitted
    }

    pub fn statistics(&mut self, request: GetStats) -> AdminResult {
        let offers = |capability| self.options.profile.capabilities.contains(capability);
        match request.kind {
            StatsType::BASIC => self.reply(self.meter.basic),
            StatsType::ENI if offers(Capabilities::ENI_STATS) => self.reply(self.meter.eni),
            StatsType::EXPRESS if offers(Capabilities::EXPRESS_STATS) => self.reply(Express {
                mode: self.options.profile.express,
                tx_packets: self.meter.express_sent,
                eligible_tx_packets: self.meter.express_sent,
                rx_packets: self.meter.express_received,
                resource_percent: 0,
            }),
            StatsType::CUSTOMER if offers(Capabilities::CUSTOMER_METRICS) => self.metrics(request),
            kind => {
                broken!(self.log, NotOffered, "statistics {kind:?}");
                Err(Status::UNSUPPORTED)
            }
        }
    }

    fn metrics(&mut self, request: GetStats) -> AdminResult {
        let Eni { bandwidth_in, bandwidth_out, packet_rate, connections, link_local } =
            self.meter.eni;
        let all = [
            bandwidth_in,
            bandwidth_out,
            packet_rate,
            connections,
            link_local,
            CONNECTIONS_AVAILABLE,
        ];
        let reported = Metrics::from_bits_truncate(request.metrics.get());
        let values: Vec<u64> =
            reported.iter().map(|one| all[one.bits().ilog2() as usize]).collect();
        let (bytes, len) = (values.as_bytes(), request.buffer.len as usize);
        if len != 0 {
            require!(self.log, len >= bytes.len(), CommandBuffer, "{len} bytes for {reported:?}");
            self.dma.write(&mut self.log, request.buffer.address.get(), bytes)?;
        }
        self.reply(reported)
    }
}

/// Whether ENA Express would carry a frame. The model assumes that every peer has it enabled.
fn uses_ena_express(mode: ExpressMode, frame: &[u8]) -> bool {
    mode.contains(ExpressMode::ENABLED)
        && Ip::parse(frame).is_some_and(|ip| {
            ip.protocol == net::TCP || (ip.protocol == net::UDP && mode.contains(ExpressMode::UDP))
        })
}
