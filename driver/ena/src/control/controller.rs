//! Owns the device: brings it up, changes it under traffic, and shuts it down.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use enara_base::driver::{opaque_predictor, rule_fields};
use enara_base::settings::{LINGER, MAX_QUEUES};
use enara_base::wake::EventFd;
use enara_base::{
    Cache, ClockReading, Error, ErrorKind, MappedPool, RegisteredMemory, ResetCause, Rule, RuleId,
    Settings, TxMode, fail,
};
use enara_defs::aenq::Groups;
use enara_defs::feature::{AenqConfig, Capabilities, FeatureId, FragmentBypass, Mtu, Timestamps};
use enara_defs::regs::ResetReason;
use enara_hal::Bus;

use super::clock::HardwareClock;
use super::counters::DeviceCounters;
use super::device::{Device, optional};
use super::features::DeviceFeatures;
use super::io_queue::{IoQueue, RingMemory};
use super::plan::Plan;
use super::registers::wait_for;
use super::status::SharedStatus;
use super::steering::Rules;
use super::watchdog::Watchdog;
use crate::Queue;
use crate::data::{Attention, QueueShared};

pub(crate) struct Controller {
    pub(super) device: Device,
    pub(super) status: SharedStatus,
    pub(super) watchdog: Watchdog,
    pub(super) counters: DeviceCounters,
    pub(super) features: DeviceFeatures,
    /// One for each queue.
    pub(super) shared_queues: Vec<Arc<QueueShared>>,
    /// The rings that the device has, by queue. They go only when it has confirmed their end.
    pub(super) io_queues: Vec<IoQueue>,
    pub(super) settings: Settings,
    pub(super) closed: Option<Error>,
    /// The device has reported itself unhealthy since it last came up.
    pub(super) unhealthy: bool,
    plan: Option<Plan>,
    pool: Option<MappedPool>,
    rules: Rules,
    /// The device has refused an RSS setting since its last reset, so flows cannot be predicted.
    rss_refused: bool,
    clock: HardwareClock,
    /// An eventfd for each MSI-X vector, so that a queue's descriptor outlives resets.
    events: Vec<Arc<EventFd>>,
    interrupts_routed: bool,
    watchdog_thread: Arc<OnceLock<Thread>>,
}

impl Controller {
    pub fn open(
        bus: Arc<dyn Bus>,
        settings: Settings,
        status: SharedStatus,
    ) -> Result<Self, Error> {
        let mut device = Device::new(bus)?;
        let mut controller = Self {
            clock: HardwareClock::new(&mut device)?,
            device,
            status,
            watchdog: Watchdog::new(),
            counters: DeviceCounters::default(),
            features: DeviceFeatures::default(),
            shared_queues: Vec::new(),
            io_queues: Vec::new(),
            settings,
            closed: None,
            unhealthy: false,
            plan: None,
            pool: None,
            rules: Rules::default(),
            rss_refused: false,
            events: Vec::new(),
            interrupts_routed: false,
            watchdog_thread: Arc::default(),
        };
        // The device's previous user may have left it running.
        controller.reset(ResetReason::NORMAL)?;
        controller.bring_up()?;
        Ok(controller)
    }

    /// The thread that queues wake when they find a fault.
    pub fn set_watchdog_thread(&self, thread: Thread) {
        let _ = self.watchdog_thread.set(thread);
    }

    /// Moves to `settings`. If that fails, the old ones are put back.
    pub fn reconfigure(&mut self, settings: Settings) -> Result<(), Error> {
        self.check_running()?;
        let plan = self.plan_for(&settings)?;
        let pool = self.pool_for(&plan)?;
        let needs_reset = self.plan.as_ref().is_some_and(|old| old.needs_reset_for(&plan));
        let old_settings = std::mem::replace(&mut self.settings, settings);
        let outcome = if needs_reset {
            self.pool = Some(pool);
            self.reset_now(ResetCause::Requested)
        } else {
            self.apply(plan, pool)
        };
        if outcome.is_err() {
            self.settings = old_settings;
            let cause = match self.device.admin.dead {
                true => ResetCause::AdminTimeout,
                false => ResetCause::FailedChange,
            };
            let _ = self.reset_now(cause); // The watchdog tries again if need be.
        }
        outcome
    }

    pub fn add_rule(&mut self, rule: Rule) -> Result<RuleId, Error> {
        self.check_running()?;
        if self.features.steering_slots() == 0 {
            fail!(
                Unsupported,
                "the device has no flow steering, which came with Nitro v5: choose ports by RSS prediction instead"
            );
        }
        let queue = rule_fields(&rule).queue;
        if queue >= self.io_queues.len() {
            fail!(
                InvalidInput,
                "the rule names queue {}, and the port has {}: configure more queues",
                queue,
                self.io_queues.len()
            );
        }
        self.rules
            .add(&mut self.device, rule, self.features.steering_slots())
            .inspect(|_| self.publish())
    }

    pub fn remove_rule(&mut self, id: RuleId) -> Result<(), Error> {
        self.check_running()?;
        self.rules.remove(&mut self.device, id).inspect(|()| self.publish())
    }

    pub fn read_clock(&mut self) -> Result<ClockReading, Error> {
        self.check_running()?;
        match &self.features.clock {
            Some(offered) => self.clock.read(&mut self.device, offered),
            None => fail!(
                Unsupported,
                "the device has no hardware clock: use an instance type that has one"
            ),
        }
    }

    /// It works during a reset too, which leaves mappings alone.
    pub fn alloc_memory(&mut self, len: usize) -> Result<RegisteredMemory, Error> {
        self.closed.clone().map_or_else(|| self.device.dma.register(len), Err)
    }

    /// Stops the device for good. If it does not confirm, this fails and its memory is leaked.
    pub fn close(&mut self, why: Error) -> Result<(), Error> {
        if self.closed.is_some() {
            return Ok(());
        }
        if !self.watchdog.is_down() {
            let has_sent = || (!self.status.lock().idle_queues_are_sending()).then_some(());
            wait_for(&*self.device.bus, LINGER, has_sent);
            self.refresh_stats();
            // The reset below is what counts, so a refusal here does not matter.
            let _ =
                self.io_queues.iter().try_for_each(|io_queue| io_queue.destroy(&mut self.device));
        }
        let outcome = self.reset(ResetReason::NORMAL);
        self.device.registers.withdraw_reply_buffer();
        if outcome.is_ok() {
            self.device.dma.release();
        }
        // A failed attempt to recover may have got as far as a confirmed reset.
        let confirmed = outcome.is_ok() || self.io_queues.is_empty();
        self.shared_queues.iter().for_each(|shared| shared.end(why.clone(), confirmed));
        self.status.lock().drop_idle_queues();
        self.closed = Some(why);
        outcome
    }

    /// Whether each tick stands in for the queues' interrupts.
    pub fn wakes_queues(&self) -> bool {
        self.closed.is_none() && self.plan.as_ref().is_some_and(|plan| plan.queue.woken_by_timer)
    }

    pub(super) fn check_running(&self) -> Result<(), Error> {
        match &self.closed {
            Some(error) => Err(error.clone()),
            None if self.watchdog.is_down() => {
                fail!(Resetting, "the device is being reset: try again shortly")
            }
            None => Ok(()),
        }
    }

    pub(super) fn stop_queues(&self) {
        self.io_queues.iter().for_each(|io_queue| io_queue.gate.revoke());
    }

    pub(super) fn reset(&mut self, reason: ResetReason) -> Result<(), Error> {
        self.stop_queues();
        self.device.reset(reason)?;
        self.io_queues.clear();
        self.rss_refused = false;
        self.clock.note_reset();
        self.counters.note_restart();
        Ok(())
    }

    /// Negotiates everything anew with a freshly reset device, which may have changed meanwhile.
    pub(super) fn bring_up(&mut self) -> Result<(), Error> {
        self.device.start()?;
        let features = DeviceFeatures::read(&mut self.device)?;
        if self.plan.is_some() && features.attributes.mac != self.features.attributes.mac {
            fail!(
                Gone,
                "the device came back with another MAC address, so it is another interface: open it anew"
            );
        }
        self.features = features;
        self.device.extended_reasons =
            features.attributes.capabilities.contains(Capabilities::EXTENDED_RESET_REASONS);
        self.device.take_hints(&features.hints);
        let mut plan = self.plan_for(&self.settings)?;

        // Linux handles a refresh of capabilities too, but never asks for one.
        let wanted = Groups::all() - Groups::REFRESH_CAPABILITIES;
        let groups = features.events.map_or(Groups::empty(), |events| events.supported & wanted);
        if features.events.is_some() {
            self.device.set(
                "enable events",
                FeatureId::AENQ,
                &AenqConfig { enabled: groups, ..AenqConfig::default() },
            )?;
        }
        if let Some(llq) = &plan.llq
            && let Err(error) = self.device.set("set its LLQ up", FeatureId::LLQ, llq)
        {
            if self.device.admin.dead || self.settings.tx_mode != TxMode::Auto {
                return Err(error);
            }
            tracing::warn!("sending from host memory: {error}");
            self.features.llq = None;
            plan = self.plan_for(&self.settings)?;
        }
        if let Some(clock) = &features.clock
            && let Err(error) = self.clock.start(&mut self.device, clock)
        {
            if self.device.admin.dead {
                return Err(error);
            }
            tracing::warn!("doing without the hardware clock: {error}");
            self.features.clock = None;
            plan = self.plan_for(&self.settings)?;
        }
        let pool = self.pool_for(&plan)?;
        if plan.timestamps() != Timestamps::default() {
            self.device.set("turn timestamps on", FeatureId::TIMESTAMPS, &plan.timestamps())?;
        }
        self.device.events.grant(&self.device.registers);
        self.apply(plan, pool)?;
        self.rules.restore(&mut self.device, features.steering_slots())?;
        self.come_up(groups);
        Ok(())
    }

    fn plan_for(&self, settings: &Settings) -> Result<Plan, Error> {
        if settings.queues < self.rules.queues_needed() {
            fail!(
                InvalidInput,
                "a steering rule names queue {}: remove it before removing the queue",
                self.rules.queues_needed() - 1
            );
        }
        let bus = &self.device.bus;
        Plan::new(
            settings,
            &self.features,
            &bus.identity(),
            bus.llq_window().map(|(_, mapping)| mapping),
        )
    }

    /// The present pool if it is large enough, and otherwise a new one.
    fn pool_for(&mut self, plan: &Plan) -> Result<MappedPool, Error> {
        let (buffers, room) = (plan.memory.buffers, plan.memory.room);
        match &self.pool {
            Some(mapped) if mapped.pool().capacity() >= buffers && mapped.pool().room() >= room => {
                Ok(mapped.clone())
            }
            _ => self.device.dma.pool(buffers, room),
        }
    }

    /// Takes the device from the queues that it has, if any, to those of `plan`, one at a time.
    fn apply(&mut self, plan: Plan, pool: MappedPool) -> Result<(), Error> {
        let old = self.plan.clone().filter(|_| !self.io_queues.is_empty());
        let same_pool =
            self.pool.replace(pool.clone()).is_some_and(|old| old.pool().is(pool.pool()));
        let unchanged = old.as_ref().is_some_and(|old| old.queue == plan.queue) && same_pool;
        let old_mtu = old.as_ref().map_or(0, |old| old.info.mtu);
        if plan.queue.moderation.is_some() {
            self.route_interrupts()?;
        }
        // No queue may be able to send more than the device has been told to expect.
        if plan.info.mtu > old_mtu {
            self.set_mtu(plan.info.mtu)?;
        }
        self.remove_queues(&plan)?;
        for index in 0..plan.info.queues {
            if index >= self.io_queues.len() || !unchanged {
                self.build_queue(index, &plan, &pool)?;
                if old.is_some() {
                    self.set_table(&plan)?; // At once, as the table still names the ring just destroyed.
                }
            } else {
                self.shared_queues[index].set_cache_limit(plan.memory.cache_limit);
                self.io_queues[index].gate.raise(Attention::Retune);
            }
        }
        self.set_table(&plan)?;
        if plan.fragment_bypass {
            // Linux repeats this whenever it has created its queues, so it may not outlast them.
            let bypass = FragmentBypass { enable: 1, ..FragmentBypass::default() };
            self.device.set("lift its limit on fragments", FeatureId::FRAGMENT_BYPASS, &bypass)?;
        }
        let outcome = plan.rss.set_function(&mut self.device);
        self.tolerate_rss_refusal(
            outcome,
            self.settings.rss_key.is_some() || self.settings.rss_function.is_some(),
        )?;
        if plan.info.mtu < old_mtu {
            self.set_mtu(plan.info.mtu)?;
        }
        self.device.dma.retire_pools(Some(pool.pool()));
        self.plan = Some(plan);
        self.publish();
        Ok(())
    }

    /// Ends the queues that `plan` lacks, once no more traffic is sent their way.
    fn remove_queues(&mut self, plan: &Plan) -> Result<(), Error> {
        let kept = plan.info.queues;
        if self.io_queues.len() > kept {
            self.set_table(plan)?;
            self.io_queues[kept..]
                .iter()
                .try_for_each(|io_queue| io_queue.destroy(&mut self.device))?;
            self.io_queues.truncate(kept);
        }
        for shared in self.shared_queues.drain(kept.min(self.shared_queues.len())..) {
            shared.end(
                Error::new(ErrorKind::Closed, "the queue was removed from its port: stop using it"),
                true,
            );
        }
        self.status.lock().truncate_queues(kept);
        Ok(())
    }

    /// Gives queue `index` new rings, or makes it if it is the next one.
    fn build_queue(&mut self, index: usize, plan: &Plan, pool: &MappedPool) -> Result<(), Error> {
        let memory = RingMemory::new(&mut self.device, &plan.queue)?; // Before the pause starts.
        if let Some(old) = self.io_queues.get(index) {
            old.destroy(&mut self.device)?;
        }
        let (io_queue, rings) =
            IoQueue::create(&mut self.device, &plan.queue, index, memory, pool.pool().room())?;
        match self.io_queues.get_mut(index) {
            Some(old) => *old = io_queue,
            None => self.io_queues.push(io_queue),
        }
        let is_new = index == self.shared_queues.len();
        if is_new {
            let event = self.event(index + 1)?;
            self.shared_queues.push(Arc::new(QueueShared::new(
                self.device.dma.id,
                event,
                self.watchdog_thread.clone(),
            )));
        }
        let shared = &self.shared_queues[index];
        shared.set_cache_limit(plan.memory.cache_limit);
        let cache =
            Cache::new(pool.clone(), plan.memory.cache_limit, shared.counters.cache.clone());
        if is_new {
            let queue = Queue::new(shared.clone(), rings, cache);
            self.status.lock().add_queue(shared.clone(), queue);
        } else {
            shared.deliver(rings, cache);
        }
        Ok(())
    }

    fn set_table(&mut self, plan: &Plan) -> Result<(), Error> {
        let sqs: Vec<u16> = self.io_queues.iter().map(IoQueue::rx_sq).collect();
        let outcome = plan.rss.set_table(&mut self.device, &sqs);
        self.tolerate_rss_refusal(outcome, self.settings.rss_table.is_some())
    }

    /// As in Linux, a device may keep its own RSS settings, unless the program `asked` for others.
    fn tolerate_rss_refusal(
        &mut self,
        outcome: Result<(), Error>,
        asked: bool,
    ) -> Result<(), Error> {
        if asked {
            return outcome;
        }
        self.rss_refused |= optional(outcome)?.is_none();
        Ok(())
    }

    fn set_mtu(&mut self, mtu: usize) -> Result<(), Error> {
        if self.features.has(FeatureId::MTU) {
            self.device.set("set its MTU", FeatureId::MTU, &Mtu { mtu: mtu as u32 })?;
        }
        Ok(())
    }

    fn event(&mut self, vector: usize) -> Result<Arc<EventFd>, Error> {
        while self.events.len() <= vector {
            self.events.push(Arc::new(EventFd::new()?));
        }
        Ok(self.events[vector].clone())
    }

    /// Routes every vector that a queue could ever use, as not all kernels can add one later.
    fn route_interrupts(&mut self) -> Result<(), Error> {
        if !self.interrupts_routed {
            let count = usize::from(self.device.bus.identity().vectors).min(MAX_QUEUES + 1);
            self.event(count - 1)?;
            let events: Vec<_> = self.events.iter().take(count).map(AsFd::as_fd).collect();
            self.device.bus.route_interrupts(&events)?;
            self.interrupts_routed = true;
        }
        Ok(())
    }

    fn publish(&self) {
        let (Some(plan), Some(mapped)) = (&self.plan, &self.pool) else { return };
        let (mut status, pool) = (self.status.lock(), mapped.pool());
        let mut info = plan.info.clone();
        info.link_up = status.info.link_up;
        info.buffers = pool.capacity();
        info.buffer_size = pool.room();
        status.info = info;
        status.predictor = Some(match self.rss_refused {
            true => opaque_predictor(plan.info.queues),
            false => plan.rss.predictor(self.rules.list()),
        });
        status.pool = Some(pool.clone());
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        if let Err(error) = self.close(Error::new(ErrorKind::Closed, "the port was closed")) {
            tracing::warn!("leaking the device's memory: {error}");
        }
    }
}
