//! The neighbour cache.
//!
//! Only the program's own look-ups create entries, so no peer can fill the table.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use enara_base::lock;

use crate::Mac;
use crate::wire::is_unicast_mac;

const CAPACITY: usize = 4096;
/// The interval between requests for one address.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// An older entry is still used, but is requested again.
const FRESH: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub struct Neighbours(Mutex<HashMap<IpAddr, Entry>>);

#[derive(Debug)]
struct Entry {
    mac: Option<Mac>,
    ask_at: Instant,
    used: Instant,
}

impl Neighbours {
    /// The MAC address of `ip` if known, and whether the caller should now send a request.
    pub fn look_up(&self, ip: IpAddr, now: Instant) -> (Option<Mac>, bool) {
        let mut table = lock(&self.0);
        if table.len() == CAPACITY
            && !table.contains_key(&ip)
            && let Some((&idlest, _)) = table.iter().min_by_key(|(_, entry)| entry.used)
        {
            table.remove(&idlest);
        }
        let entry = table.entry(ip).or_insert(Entry { mac: None, ask_at: now, used: now });
        let ask = entry.ask_at <= now;
        if ask {
            entry.ask_at = now + RETRY_INTERVAL;
        }
        entry.used = now;
        (entry.mac, ask)
    }

    pub fn learn(&self, ip: IpAddr, mac: Mac) {
        if let Some(entry) = lock(&self.0).get_mut(&ip).filter(|_| is_unicast_mac(mac)) {
            entry.mac = Some(mac);
            entry.ask_at = entry.used + FRESH;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = [2, 0, 0, 0, 0, 7];

    fn ip(number: usize) -> IpAddr {
        IpAddr::V4((0x0a00_0000 + number as u32).into())
    }

    #[test]
    fn questions_are_spaced_and_old_answers_are_used_while_asked_again() {
        let (table, now) = (Neighbours::default(), Instant::now());
        assert_eq!(table.look_up(ip(1), now), (None, true));
        assert_eq!(table.look_up(ip(1), now), (None, false));
        assert_eq!(table.look_up(ip(1), now + RETRY_INTERVAL), (None, true));
        table.learn(ip(1), MAC);
        assert_eq!(table.look_up(ip(1), now), (Some(MAC), false));
        assert_eq!(table.look_up(ip(1), now + RETRY_INTERVAL + FRESH), (Some(MAC), true));
    }

    #[test]
    fn the_table_is_bounded_and_forgets_the_idlest() {
        let (table, start) = (Neighbours::default(), Instant::now());
        table.learn(ip(0), MAC);
        assert!(lock(&table.0).is_empty());
        for number in 0..=CAPACITY {
            table.look_up(ip(number), start + Duration::from_micros(number as u64));
        }
        assert_eq!(lock(&table.0).len(), CAPACITY);
        assert!(!lock(&table.0).contains_key(&ip(0)));
    }
}
