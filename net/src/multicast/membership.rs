//! The group member's state machine (RFC 3376, sections 5 and 7.2; RFC 3810, sections 6 and 8.2).
//!
//! Other members' reports suppress none of ours, which a snooping switch needs to see.

use std::net::IpAddr;
use std::time::Duration;

use enara_base::{Error, Packet, fail};

use super::message::{self, MAX_RECORDS, Query, Record, Version};
use super::set::GroupSet;
use crate::Mac;

/// The most groups that a program may join.
const MAX_GROUPS: usize = 1024;
const DEFAULT_ROBUSTNESS: u8 = 2;
const UNSOLICITED_REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// Older queries do not carry the Query Interval, so this follows from its default.
const OLDER_QUERIER_PRESENT: Duration = Duration::from_secs(2 * 125 + 10);

#[derive(Debug)]
pub struct Membership {
    mac: Mac,
    /// IPv4's and IPv6's, where the host has an address to report from.
    families: [Option<Family>; 2],
    groups: Vec<Group>,
    random: u64,
}

#[derive(Clone, Copy, Debug)]
struct Family {
    source: IpAddr,
    robustness: u8,
    /// The Querier Present timers.
    v1_until: Duration,
    v2_until: Duration,
}

#[derive(Debug)]
struct Group {
    ip: IpAddr,
    /// Joins less leaves.
    joins: usize,
    /// The host is a member whatever the program does.
    is_permanent: bool,
    /// The State-Change Reports yet to be sent, and when the next is due.
    changes_left: u8,
    change_at: Duration,
    /// When the answer to a query is due.
    answer_at: Option<Duration>,
}

impl Membership {
    /// `sources` are the addresses that IGMP and MLD report from.
    pub fn new(mac: Mac, sources: [Option<IpAddr>; 2]) -> Self {
        let family = |source| Family {
            source,
            robustness: DEFAULT_ROBUSTNESS,
            v1_until: Duration::ZERO,
            v2_until: Duration::ZERO,
        };
        // The delays need only differ from those of the link's other hosts.
        let random = mac.iter().fold(1, |seed, &byte| seed << 8 | u64::from(byte));
        Self { mac, families: sources.map(|it| it.map(family)), groups: Vec::new(), random }
    }

    /// Makes the host a member for good. It says so only when a querier asks.
    pub fn join_permanently(&mut self, ip: IpAddr, set: &GroupSet) {
        if self.groups.iter().all(|group| group.ip != ip) {
            self.groups.push(Group { is_permanent: true, ..Group::new(ip) });
            set.insert(ip);
        }
    }

    /// Acts as if an IGMPv2 querier were always present.
    pub fn force_igmp_v2(&mut self) {
        if let [Some(ipv4), _] = &mut self.families {
            ipv4.v2_until = Duration::MAX;
        }
    }

    pub fn join(&mut self, ip: IpAddr, now: Duration, set: &GroupSet) -> Result<(), Error> {
        let Some(family) = self.family(ip) else {
            let name = if ip.is_ipv4() { "IPv4" } else { "IPv6" };
            fail!(InvalidInput, "cannot join {ip}: give the port an {name} address");
        };
        self.groups.retain(|group| group.is_member() || group.changes_left > 0);
        let known = self.groups.iter().position(|group| group.ip == ip);
        let others = self.groups.iter().filter(|group| group.joins > 0 && group.ip != ip);
        if others.count() == MAX_GROUPS {
            fail!(Exhausted, "cannot join {ip}, as {MAX_GROUPS} groups are joined: leave one");
        }
        let at = known.unwrap_or_else(|| {
            self.groups.push(Group::new(ip));
            self.groups.len() - 1
        });
        let group = &mut self.groups[at];
        if !group.is_member() {
            set.insert(ip);
            group.change(family.robustness, now);
        }
        group.joins += 1;
        Ok(())
    }

    pub fn leave(&mut self, ip: IpAddr, now: Duration, set: &GroupSet) -> Result<(), Error> {
        let family = self.family(ip);
        let group = self.groups.iter_mut().find(|group| group.ip == ip && group.joins > 0);
        let (Some(family), Some(group)) = (family, group) else {
            fail!(InvalidInput, "cannot leave {ip}: give a group that was joined");
        };
        group.joins -= 1;
        if !group.is_member() {
            set.remove(ip);
            let reports = match family.version(now) {
                Version::IgmpV1 => 0, // It has no Leave Group.
                Version::IgmpV2 => 1,
                Version::IgmpV3 => family.robustness,
            };
            group.change(reports, now);
        }
        Ok(())
    }

    pub fn on_query(&mut self, query: &Query, now: Duration) {
        let Some(family) = &mut self.families[usize::from(query.group.is_ipv6())] else { return };
        let (is_general, until) = (query.group.is_unspecified(), now + OLDER_QUERIER_PRESENT);
        match query.version {
            Version::IgmpV1 => family.v1_until = until,
            Version::IgmpV2 if is_general => family.v2_until = family.v2_until.max(until),
            Version::IgmpV2 => {}
            Version::IgmpV3 if query.robustness == 0 => family.robustness = DEFAULT_ROBUSTNESS,
            Version::IgmpV3 => family.robustness = query.robustness,
        }
        // With one delay for all, the answers share a report.
        let shared = (family.version(now) == Version::IgmpV3)
            .then(|| random_delay(&mut self.random, query.max_response));
        let is_asked =
            |ip: IpAddr| ip == query.group || is_general && ip.is_ipv4() == query.group.is_ipv4();
        for group in self.groups.iter_mut().filter(|it| it.is_member() && is_asked(it.ip)) {
            // An answer that is due in time stays, so a flood of queries cannot hasten it.
            if group.answer_at.is_none_or(|at| at > now + query.max_response) {
                let own_delay = || random_delay(&mut self.random, query.max_response);
                group.answer_at = Some(now + shared.unwrap_or_else(own_delay));
            }
        }
    }

    /// When the next report is due.
    pub fn deadline(&self) -> Option<Duration> {
        self.groups.iter().filter_map(Group::deadline).min()
    }

    /// Writes a report that is due into `packet`, if there is one.
    pub fn write_report(&mut self, packet: &mut Packet, now: Duration) -> Option<()> {
        let mut records = [(Record::Member, message::ALL_NODES); MAX_RECORDS];
        let (family, count) = self.take_records(&mut records, now)?;
        let from = (self.mac, family.source);
        message::write_report(packet, from, family.version(now), &records[..count])
    }

    /// Fills the front of `records` for one report. Returns its family, and how many it has.
    fn take_records(
        &mut self,
        records: &mut [(Record, IpAddr)],
        now: Duration,
    ) -> Option<(Family, usize)> {
        let is_due = |group: &Group| group.deadline().is_some_and(|at| at <= now);
        let family = self.family(self.groups.iter().find(|group| is_due(group))?.ip)?;
        let room = if family.version(now) == Version::IgmpV3 { records.len() } else { 1 };
        let repeat_at = now + random_delay(&mut self.random, UNSOLICITED_REPORT_INTERVAL);
        let of_family =
            self.groups.iter_mut().filter(|it| it.ip.is_ipv4() == family.source.is_ipv4());
        let mut count = 0;
        for (record, group) in records[..room].iter_mut().zip(of_family.filter(|it| is_due(it))) {
            *record = (group.take_record(now, repeat_at), group.ip);
            count += 1;
        }
        Some((family, count))
    }

    fn family(&self, group: IpAddr) -> Option<Family> {
        self.families[usize::from(group.is_ipv6())]
    }
}

impl Family {
    /// The Host Compatibility Mode.
    fn version(&self, now: Duration) -> Version {
        if now < self.v1_until {
            Version::IgmpV1
        } else if now < self.v2_until {
            Version::IgmpV2
        } else {
            Version::IgmpV3
        }
    }
}

impl Group {
    fn new(ip: IpAddr) -> Self {
        let change_at = Duration::ZERO;
        Self { ip, joins: 0, is_permanent: false, changes_left: 0, change_at, answer_at: None }
    }

    fn is_member(&self) -> bool {
        self.joins > 0 || self.is_permanent
    }

    /// Replaces whatever was pending.
    fn change(&mut self, reports: u8, now: Duration) {
        self.changes_left = reports;
        self.change_at = now;
        self.answer_at = None;
    }

    fn deadline(&self) -> Option<Duration> {
        self.answer_at.into_iter().chain((self.changes_left > 0).then_some(self.change_at)).min()
    }

    /// A State-Change Report serves as an answer that is due as well.
    fn take_record(&mut self, now: Duration, repeat_at: Duration) -> Record {
        self.answer_at.take_if(|at| *at <= now);
        if self.changes_left == 0 || self.change_at > now {
            return Record::Member;
        }
        self.changes_left -= 1;
        self.change_at = repeat_at;
        if self.is_member() { Record::Joined } else { Record::Left }
    }
}

/// A delay above 0 and up to 7/8 of `limit`, which leaves the report time to arrive.
fn random_delay(state: &mut u64, limit: Duration) -> Duration {
    // Knuth's linear congruential generator, whose top bits are the good ones.
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
    limit * (1 + (*state >> 32) as u32 % 896) / 1024
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn member(seed: u8) -> Membership {
        let sources = ["192.0.2.1", "fe80::1"].map(|it| it.parse().ok());
        Membership::new([2, 0, 0, 0, 0, seed], sources)
    }

    fn group(number: usize) -> IpAddr {
        match number % 2 {
            0 => Ipv4Addr::from_bits(0xef00_0000 + number as u32).into(),
            _ => Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0, number as u16).into(),
        }
    }

    fn general(version: Version) -> Query {
        let group = Ipv4Addr::UNSPECIFIED.into();
        Query { version, group, max_response: 10 * SECOND, robustness: 0 }
    }

    type Report = (Duration, Version, Vec<(Record, IpAddr)>);

    /// Each report that is due by `end`, with its time and version.
    fn reports(member: &mut Membership, end: Duration) -> Vec<Report> {
        let (mut all, mut records) = (Vec::new(), [(Record::Member, group(0)); MAX_RECORDS]);
        while let Some(now) = member.deadline().filter(|&at| at <= end) {
            let (family, count) = member.take_records(&mut records, now).unwrap();
            all.push((now, family.version(now), records[..count].to_vec()));
        }
        all
    }

    #[test]
    fn an_older_querier_sets_the_version_until_it_falls_silent() {
        for (version, leaves) in [(Version::IgmpV1, 0), (Version::IgmpV2, 1)] {
            let (mut member, set) = (member(1), GroupSet::new());
            member.on_query(&general(version), Duration::ZERO);
            member.on_query(&general(Version::IgmpV3), SECOND);
            let mut join_and_leave = |at: u32| {
                member.join(group(0), at * SECOND, &set).unwrap();
                let mut sent = reports(&mut member, (at + 1) * SECOND);
                member.leave(group(0), (at + 1) * SECOND, &set).unwrap();
                sent.extend(reports(&mut member, Duration::MAX));
                Vec::from_iter(sent.into_iter().map(|(_, version, it)| (version, it[0].0)))
            };
            let expected = |version, leaves| {
                [vec![(version, Record::Joined); 2], vec![(version, Record::Left); leaves]].concat()
            };
            assert_eq!(join_and_leave(258), expected(version, leaves));
            assert_eq!(join_and_leave(260), expected(Version::IgmpV3, 2));
        }
    }

    #[test]
    fn the_groups_are_bounded_and_share_reports() {
        let (mut member, set) = (member(1), GroupSet::new());
        (0..MAX_GROUPS).for_each(|it| member.join(group(it), Duration::ZERO, &set).unwrap());
        assert!(member.join(group(MAX_GROUPS), Duration::ZERO, &set).is_err());
        member.join(group(0), Duration::ZERO, &set).unwrap();
        reports(&mut member, SECOND);
        (0..100).for_each(|_| member.on_query(&general(Version::IgmpV3), SECOND));
        let answers = reports(&mut member, Duration::MAX);
        assert_eq!(answers.len(), (MAX_GROUPS / 2).div_ceil(MAX_RECORDS));
        assert_eq!(answers.iter().map(|it| it.2.len()).sum::<usize>(), MAX_GROUPS / 2);
    }

    #[test]
    fn whatever_happens_members_answer_in_time_and_no_others_do() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed.into());
            let (mut member, set, mut now) = (member(seed), GroupSet::new(), Duration::ZERO);
            let (mut joins, mut owed) = ([0; 8], HashMap::new());
            for _ in 0..300 {
                let number = random.usize(..joins.len());
                let ip = group(number);
                match random.u8(..4) {
                    0 => {
                        member.join(ip, now, &set).unwrap();
                        joins[number] += 1;
                        if joins[number] == 1 {
                            owed.insert(ip, now);
                        }
                    }
                    1 | 2 => {
                        assert_eq!(member.leave(ip, now, &set).is_ok(), joins[number] > 0);
                        joins[number] -= i32::from(joins[number] > 0);
                    }
                    _ => {
                        let version = random.choice([Version::IgmpV2, Version::IgmpV3]).unwrap();
                        let mut query = general(version);
                        query.max_response = random.u32(..30) * SECOND / 10;
                        query.group = random.choice([query.group, ip]).unwrap();
                        member.on_query(&query, now);
                        let is_asked =
                            |it: &IpAddr| *it == query.group || query.group != ip && it.is_ipv4();
                        for asked in (0..joins.len()).map(group).filter(is_asked) {
                            let by = owed.entry(asked).or_insert(Duration::MAX);
                            *by = (now + query.max_response).min(*by);
                        }
                    }
                }
                let is_member = |ip| (0..joins.len()).any(|it| group(it) == ip && joins[it] > 0);
                owed.retain(|&ip, _| is_member(ip));
                now += random.u32(..1000) * SECOND / 1000;
                for (at, _, records) in reports(&mut member, now) {
                    for (record, ip) in records {
                        assert_eq!(record != Record::Left, is_member(ip), "seed {seed}");
                        assert!(owed.remove(&ip).is_none_or(|by| at <= by), "seed {seed}");
                    }
                }
                assert!(owed.values().all(|&by| by > now), "seed {seed}");
                assert_eq!(set.contains(ip), is_member(ip), "seed {seed}");
            }
        }
    }
}
