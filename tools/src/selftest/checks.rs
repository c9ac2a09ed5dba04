//! The checks, in the order in which they run. Each starts from the port's initial settings.

use std::time::{Duration, Instant};

use enara::{Fencing, LlqMapping, Moderation, Queue, TxMode};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::fixture::{Check, Fixture};
use super::outcome::{CheckError, Outcome, Skip};
use super::peer::REPLY_TIMEOUT;
use super::probe::Sizes;

/// Enough to wrap any Tx ring, so that both values of the phase bit are used.
const PROBES: u64 = 2500;
const FEW_PROBES: u64 = 256;
const RESETS: usize = 3;
const SLEEPS: u64 = 50;
/// Rx and Tx depths that every device has.
const RINGS: [(usize, usize); 3] = [(256, 256), (1024, 512), (512, 256)];

pub const CHECKS: [(&str, Check); 14] = [
    ("write-combining", write_combining),
    ("reset", reset),
    ("resize", resize),
    ("llq-128-per-doorbell", |fixture| llq(fixture, 128, Fencing::PerDoorbell)),
    ("llq-128-per-entry", |fixture| llq(fixture, 128, Fencing::PerEntry)),
    ("llq-256-per-doorbell", |fixture| llq(fixture, 256, Fencing::PerDoorbell)),
    ("llq-256-per-entry", |fixture| llq(fixture, 256, Fencing::PerEntry)),
    ("jumbo-frames", jumbo_frames),
    ("checksum-offload", checksum_offload),
    ("rss", rss),
    ("reset-under-traffic", reset_under_traffic),
    ("resize-under-traffic", resize_under_traffic),
    ("sleep-under-traffic", sleep_under_traffic),
    ("shutdown", shutdown),
];

pub fn round_trip(fixture: &Fixture) -> Outcome {
    fixture.traffic()?.exchange(PROBES)
}

fn write_combining(fixture: &Fixture) -> Outcome {
    match fixture.port.info().llq.ok_or(Skip::NotOffered)?.mapping {
        LlqMapping::WriteCombined => {
            Ok("the kernel lists the LLQ window as write-combining".into())
        }
        LlqMapping::Uncached => Err(CheckError::Uncached),
        LlqMapping::Model => Err(Skip::Model.into()),
        _ => Err(Skip::Unverified.into()),
    }
}

fn reset(fixture: &Fixture) -> Outcome {
    let (before, start) = (fixture.port.info(), Instant::now());
    fixture.port.reset()?;
    let took = start.elapsed();
    fixture.await_link()?;
    require(fixture.port.info() == before, CheckError::NotApplied)?;
    Ok(format!("the device came back as it was, in {took:.1?}"))
}

fn resize(fixture: &Fixture) -> Outcome {
    RINGS.into_iter().try_for_each(|depths| set_rings(&fixture.port, depths))?;
    Ok(format!("the rings took {} other sizes", RINGS.len()))
}

fn llq(fixture: &Fixture, entry_size: usize, fencing: Fencing) -> Outcome {
    require(fixture.port.info().llq_entry_sizes.contains(&entry_size), Skip::NotOffered)?;
    let mode = if entry_size == 128 { TxMode::Llq128 } else { TxMode::Llq256 };
    fixture.configure(|config| config.tx_mode(mode).fencing(fencing))?;
    let agreed = fixture.port.info().llq.map(|llq| (llq.entry_size, llq.fencing));
    require(agreed == Some((entry_size, fencing)), CheckError::NotApplied)?;
    fixture.traffic()?.exchange(PROBES)
}

fn jumbo_frames(fixture: &Fixture) -> Outcome {
    let (mtu, mut traffic) = (fixture.port.info().mtu, fixture.traffic()?);
    require(mtu > 1500, Skip::SmallMtu)?;
    traffic.sizes = Sizes::Exactly(mtu);
    Ok(format!("{} at an MTU of {mtu}", traffic.exchange(FEW_PROBES)?))
}

/// A wrong checksum is always detected: the peer either drops the probe or reflects the checksum.
fn checksum_offload(fixture: &Fixture) -> Outcome {
    let (offloads, mut traffic) = (fixture.port.info().offloads, fixture.traffic()?);
    let (fills, verifies) = if fixture.peer()?.path.to.is_ipv4() {
        (offloads.tx_l4_ipv4, offloads.rx_l4_ipv4)
    } else {
        (offloads.tx_l4_ipv6, offloads.rx_l4_ipv6)
    };
    let in_software = || fixture.port.stats().total.tx_csum_software;
    let before = in_software();
    traffic.offload = true;
    let exchanged = traffic.exchange(FEW_PROBES)?;
    require(!fills || in_software() == before, CheckError::NotOffloaded)?;
    let verified = traffic.replies.iter().filter(|reply| reply.checksum_verified).count();
    require(!verifies || verified > 0, CheckError::NotVerified)?;
    let filler = if fills { "the device" } else { "software" };
    Ok(format!("{exchanged}; {filler} filled checksums in, and the device verified {verified}"))
}

fn rss(fixture: &Fixture) -> Outcome {
    let (path, queues) = (fixture.peer()?.path, fixture.port.info().max_queues.min(4));
    require(queues > 1, Skip::NotOffered)?;
    fixture.configure(|config| config.queues(queues))?;
    let predictor = fixture.port.predictor();
    let mut traffic = fixture.traffic()?;
    traffic.exchange(FEW_PROBES)?;
    let (replies, mut wrong) = (traffic.replies.len(), 0);
    for reply in &traffic.replies {
        let flow = path.flow(reply.number).reversed();
        let hash = predictor.hash(flow).map_err(Skip::from)?;
        let queue = predictor.queue(flow).map_err(Skip::from)?;
        wrong += usize::from((reply.hash, reply.queue) != (Some(hash), queue));
    }
    require(wrong == 0, CheckError::Mispredicted { wrong, replies })?;
    Ok(format!("{replies} replies on {queues} queues had the hash and queue predicted"))
}

fn reset_under_traffic(fixture: &Fixture) -> Outcome {
    let (port, mut traffic) = (&fixture.port, fixture.traffic()?);
    traffic.during(0..RESETS, |_| Ok(port.reset()?))?;
    fixture.await_link()?;
    Ok(format!("after {RESETS} resets, {}", traffic.exchange(FEW_PROBES)?))
}

fn resize_under_traffic(fixture: &Fixture) -> Outcome {
    let (port, mut traffic) = (&fixture.port, fixture.traffic()?);
    let resets = || port.stats().device.total_resets;
    let before = resets();
    traffic.during(RINGS, |depths| set_rings(port, depths))?;
    let exchanged = traffic.exchange(FEW_PROBES)?;
    Ok(format!("after {} resizes and {} resets, {exchanged}", RINGS.len(), resets() - before))
}

/// A sleep counts if the descriptor was not readable before the probe was sent, and readable after.
/// The watchdog wakes sleepers once a second in case an interrupt is lost, so one wake-up per
/// second is subtracted.
fn sleep_under_traffic(fixture: &Fixture) -> Outcome {
    fixture.peer()?;
    require(fixture.port.info().interrupts, Skip::NotOffered)?;
    fixture.configure(|config| config.queues(1).interrupts(Moderation::Immediate))?;
    let (mut traffic, start) = (fixture.traffic()?, Instant::now());
    let (mut woken, mut interrupts) = (0_u64, 0);
    while interrupts < SLEEPS && start.elapsed() < REPLY_TIMEOUT {
        traffic.receive()?;
        if traffic.queues[0].arm()? && !readable(&traffic.queues[0], Duration::from_millis(2))? {
            traffic.send(1)?;
            woken += u64::from(readable(&traffic.queues[0], REPLY_TIMEOUT)?);
        }
        interrupts = woken.saturating_sub(start.elapsed().as_secs() + 1);
    }
    require(interrupts > 0, CheckError::NoInterrupts)?;
    Ok(format!("MSI-X ended {interrupts} sleeps or more, and {}", traffic.exchange(FEW_PROBES)?))
}

fn shutdown(fixture: &Fixture) -> Outcome {
    fixture.port.close()?;
    Ok("the device confirmed that it had stopped".into())
}

fn set_rings(port: &enara::Port, (rx, tx): (usize, usize)) -> Result<(), CheckError> {
    port.reconfigure(|config| config.rx_ring(rx).tx_ring(tx))?;
    let info = port.info();
    require((info.rx_ring, info.tx_ring) == (rx, tx), CheckError::NotApplied)
}

fn readable(queue: &Queue, within: Duration) -> Result<bool, CheckError> {
    let within = Timespec { tv_sec: within.as_secs() as _, tv_nsec: within.subsec_nanos().into() };
    let ready =
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(queue, PollFlags::IN)], Some(&within)));
    Ok(ready? > 0)
}

fn require(holds: bool, otherwise: impl Into<CheckError>) -> Result<(), CheckError> {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
