//! Parses and formats counts, sizes, rates and times.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
/// The size of the kernel's usual CPU set.
const CORES: usize = 1024;

/// A whole number from 1 up, such as `1000`, `1,000`, `1e6`, `1.5M` or `64KiB`.
pub fn count<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let text = ungroup(text)?;
    let lower = text.to_lowercase();
    let number = lower.trim_end_matches("bytes");
    // Refuse fractions: the library would round them, and in many locales 1.000 means a thousand.
    let is_fraction = number.contains('.') && !number.contains(['k', 'm', 'g', 't', 'e']);
    match parse_size::parse_size(number.trim()) {
        Ok(0) => Err("expected at least 1".into()),
        Ok(value) if !is_fraction => T::try_from(value).map_err(|_| "that is too large".into()),
        Err(parse_size::Error::PosOverflow) => Err("that is too large".into()),
        _ => Err("expected a whole number, such as 1000, 1.5M or 64Ki".into()),
    }
}

/// `FIRST-LAST`, or one value as both.
pub fn range<T: PartialOrd>(
    text: &str,
    value: impl Fn(&str) -> Result<T, String>,
) -> Result<(T, T), String> {
    let (first, last) = text.split_once(['-', '–']).unwrap_or((text, text));
    let range = Some((value(first)?, value(last)?)).filter(|(first, last)| first <= last);
    range.ok_or_else(|| "expected the lower end of the range first".into())
}

/// A percentage from 0 up, such as `5` or `0.1%`.
pub fn percent(text: &str) -> Result<f64, String> {
    let number = ungroup(text)?.trim_end_matches('%').trim().parse().ok();
    let percent = number.filter(|it: &f64| it.is_finite() && *it >= 0.0);
    percent.ok_or_else(|| "expected a percentage, such as 5 or 0.1%".into())
}

/// How fast to send.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Packets(f64),
    /// Bits a second, counting each frame's FCS but not its preamble or gap.
    Bits(f64),
}

impl Rate {
    /// In packets a second, for frames of `size` bytes.
    pub fn packets(self, size: f64) -> f64 {
        match self {
            Self::Packets(rate) => rate,
            Self::Bits(rate) => rate / (8.0 * size),
        }
    }
}

/// A rate such as `10k`, `1.5mpps`, `2 Gbps` or `100MB/s`. With no unit it is in packets.
pub fn rate(text: &str) -> Result<Rate, String> {
    const EXPECTED: &str = "expected a rate in packets or bits, such as 10kpps or 2Gbps";
    let text = ungroup(text)?;
    if text.ends_with('%') {
        return Err(format!("an ENA has no link speed to take a share of: {EXPECTED}"));
    }
    let lower = text.to_ascii_lowercase();
    let strip = |text: &str, units: &[&str]| {
        units.iter().find_map(|unit| text.strip_suffix(unit)).map(|it| it.trim().to_owned())
    };
    let (number, bits) = None
        .or_else(|| Some((strip(&text, &["Bps", "B/s"])?, Some(8.0))))
        .or_else(|| Some((strip(&lower, &["bps", "b/s", "bit/s", "bits/s", "bit"])?, Some(1.0))))
        .or_else(|| Some((strip(&lower, &["pps", "fps", "packets/s", "p/s", "/s"])?, None)))
        .unwrap_or((lower, None));
    let scaled = || parse_size::parse_size(&number).ok().filter(|_| !number.ends_with('b'));
    let value = number.parse().ok().or_else(|| Some(scaled()? as f64)).ok_or(EXPECTED)?;
    match bits {
        None if (1e-3..1e9).contains(&value) => Ok(Rate::Packets(value)),
        Some(bits) if (1.0..=1e13).contains(&value) => Ok(Rate::Bits(value * bits)),
        None => Err("expected from 0.001 to under 1G packets a second; for bits, add bps".into()),
        Some(_) => Err("expected from 1 bit to 10T bits a second".into()),
    }
}

/// A [`delay`] above zero.
pub fn duration(text: &str) -> Result<Duration, String> {
    Some(delay(text)?).filter(|time| !time.is_zero()).ok_or("expected a time above zero".into())
}

/// A time such as `0`, `500ms`, `1.5s` or `2min 30s`. With no unit it is in seconds.
pub fn delay(text: &str) -> Result<Duration, String> {
    let text = ungroup(text)?.to_lowercase();
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text).ok(),
    };
    (parsed.filter(|time| *time <= LONGEST))
        .ok_or_else(|| "expected a time of up to a year, such as 500ms or 10s".into())
}

/// A list of distinct CPU numbers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cores(pub Vec<usize>);

/// A list such as `2`, `2,4` or `2-5,8`.
pub fn cores(text: &str) -> Result<Cores, String> {
    let number = |text: &str| text.trim().parse().ok().filter(|&core: &usize| core < CORES);
    let mut cores = Vec::new();
    for item in text.trim().trim_end_matches(',').split(',') {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let range = number(first).zip(number(last)).filter(|(first, last)| first <= last);
        let (first, last) = range.ok_or("expected CPU numbers, such as 2 or 2,4-7")?;
        for core in first..=last {
            if cores.contains(&core) {
                return Err(format!("core {core} is listed twice, and can run only one poller"));
            }
            cores.push(core);
        }
    }
    Ok(Cores(cores))
}

/// Where to send: an address, with or without a UDP port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub ip: IpAddr,
    pub port: Option<u16>,
}

impl Peer {
    /// The discard service's, which ordinary hosts ignore.
    pub const DEFAULT_PORT: u16 = 9;

    pub fn socket(self) -> SocketAddr {
        SocketAddr::new(self.ip, self.port.unwrap_or(Self::DEFAULT_PORT))
    }
}

/// `192.0.2.2`, `192.0.2.2:7`, `2001:db8::2` or `[2001:db8::2]:7`.
pub fn peer(text: &str) -> Result<Peer, &'static str> {
    let text = text.trim();
    match (text.parse::<SocketAddr>(), text.trim_matches(['[', ']']).parse::<IpAddr>()) {
        (Ok(to), _) if to.port() != 0 => {
            Ok(Peer { ip: to.ip().to_canonical(), port: Some(to.port()) })
        }
        (_, Ok(ip)) => Ok(Peer { ip: ip.to_canonical(), port: None }),
        _ => Err(
            "expected an IP address and a port from 1 to 65535, such as 192.0.2.2:7 or [2001:db8::2]:7",
        ),
    }
}

/// Removes thousands separators. Any other comma may be a decimal comma, so it is refused.
fn ungroup(text: &str) -> Result<String, String> {
    let text = text.trim();
    let digits = |group: &str| group.bytes().take_while(u8::is_ascii_digit).count();
    let is_grouped = !text.starts_with("0,") && text.split(',').skip(1).all(|it| digits(it) == 3);
    is_grouped
        .then(|| text.replace(',', ""))
        .ok_or_else(|| "a comma can only group thousands: write a fraction with a point".into())
}

/// Formats a value with an SI prefix, such as `1.50 Mpps`.
pub fn scaled(value: f64, unit: &str) -> String {
    let prefixes = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (scale, prefix) = prefixes.into_iter().find(|it| value >= it.0).unwrap_or((1.0, ""));
    format!("{:.2} {prefix}{unit}", value / scale)
}

/// Formats a time, such as `12.34 µs`.
pub fn nanos(nanos: u64) -> String {
    match nanos {
        ..1_000 => format!("{nanos} ns"),
        1_000..1_000_000 => format!("{:.2} µs", nanos as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.2} ms", nanos as f64 / 1e6),
        _ => format!("{:.2} s", nanos as f64 / 1e9),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts() {
        for text in ["1500000", "1,500,000", "1_500_000", "1 500 000", "1.5M", " 1.5 m ", "15e5"] {
            assert_eq!(count(text), Ok(1_500_000u64), "{text}");
        }
        assert_eq!([count("64KiB"), count("64B"), count("64 bytes")], [Ok(65536), Ok(64), Ok(64)]);
        for text in ["", "0", "-1", "1.5", "1.000", "1,5M", "ten", "1e30", "70k"] {
            assert!(count::<u16>(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rates() {
        for text in ["1.5mpps", "1.5 Mpps", "1,500,000", "1500k", "1.5e6 pps", "1.5M/s"] {
            assert_eq!(rate(text), Ok(Rate::Packets(1.5e6)), "{text}");
        }
        for text in ["2 Gbps", "2gbit", "2Gb/s", "2000 Mbit/s", "250MB/s", "2GBPS"] {
            assert_eq!(rate(text), Ok(Rate::Bits(2e9)), "{text}");
        }
        assert_eq!(rate("0.5pps"), Ok(Rate::Packets(0.5)));
        for text in ["", "0", "-5", "nan", "inf", "50%", "10G", "1,5Mpps", "10Mb", "fast"] {
            assert!(rate(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for text in ["1.5", "1.5s", "1500ms", "1,500 ms", "1s 500ms", " 1.5 S", "1.5 seconds"] {
            assert_eq!(duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert_eq!([delay("0"), delay("0s")], [Ok(Duration::ZERO), Ok(Duration::ZERO)]);
        assert_eq!(duration("1M"), Ok(Duration::from_secs(60)));
        for text in ["", "0", "-1", "nan", "1,5s", "1e30", "2years", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn lists_of_cores() {
        assert_eq!(cores("2, 4-6,"), Ok(Cores(vec![2, 4, 5, 6])));
        for text in ["", "3-1", "1,1", "0-99999999999", "all"] {
            assert!(cores(text).is_err(), "{text}");
        }
    }

    #[test]
    fn peers() {
        let socket = |text| peer(text).map(|it| it.socket().to_string());
        assert_eq!(socket("192.0.2.2").unwrap(), "192.0.2.2:9");
        assert_eq!(socket("[2001:db8::2]").unwrap(), "[2001:db8::2]:9");
        assert_eq!(socket(" [2001:db8::2]:7").unwrap(), "[2001:db8::2]:7");
        assert!(socket("192.0.2.2:0").is_err() && socket("192.0.2.2:65536").is_err());
    }
}
