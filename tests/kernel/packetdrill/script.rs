//! Reads the part of packetdrill's language that the applicable scripts use. Anything else is an
//! error, so that no statement is skipped unseen.

use std::str::FromStr;

use enara_net::tcp::{Flags, Micros};

use crate::packet::{Options, Packet};

#[derive(Default)]
pub struct Script {
    /// The only IP version that it is for.
    pub ipv6: Option<bool>,
    /// Whether the rate of the timestamp clock is checked.
    pub checks_clock: bool,
    /// The names under `net.ipv4` that it sets, and their values. No script's shell code is run.
    pub sysctls: Vec<(String, String)>,
    pub mtu: Option<u16>,
    pub events: Vec<Event>,
}

pub struct Event {
    pub line: usize,
    /// `None` stands for any time.
    pub time: Option<Time>,
    pub action: Action,
}

#[derive(Clone, Copy)]
pub struct Time {
    /// Whether it counts from the last event, and not from the start.
    pub is_relative: bool,
    pub start: Micros,
    /// The end of a range, or of a call that blocks.
    pub end: Option<Micros>,
}

pub enum Action {
    Inbound(Packet),
    Outbound(Packet),
    TooBig {
        seq: u32,
        mtu: u16,
    },
    /// A call on a descriptor, and what it returns.
    Call(i64, Call, Outcome),
    Assert(Vec<(Variable, u64)>),
}

/// A number, or the name of an `errno`.
pub type Outcome = Result<i64, String>;

#[derive(Clone, Copy, Debug)]
pub enum Call {
    Socket,
    Listen(i32),
    Accept,
    Connect,
    Write(usize),
    Read(usize),
    Shutdown,
    Close,
    /// `SIOCINQ`, which here returns the count.
    Unread,
    SendBuffer(usize),
    ReceiveBuffer(usize),
    UserTimeout(u32),
}

/// The fields of `tcp_info` that mean the same in any TCP. Assertions on the others are left out.
#[derive(Clone, Copy, Debug)]
pub enum Variable {
    /// In segments.
    Cwnd,
    Mss,
    BytesReceived,
}

impl Script {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut script, mut statement, mut first_line) = (Self::default(), String::new(), 0);
        for (line, text) in (1..).zip(text.lines()) {
            if statement.is_empty() {
                first_line = line;
            }
            statement += text.split("//").next().unwrap_or_default();
            let is_open = statement.matches('`').count() % 2 == 1
                || statement.contains("%{") != statement.contains("}%");
            if is_open {
                statement.push('\n');
                continue;
            }
            let whole = statement.trim();
            script.add(first_line, whole).ok_or(format!("line {line}: cannot read {whole:?}"))?;
            statement.clear();
        }
        Ok(script)
    }

    fn add(&mut self, line: usize, statement: &str) -> Option<()> {
        if let Some(option) = statement.strip_prefix("--") {
            match option.split_once('=')? {
                ("ip_version", version) => self.ipv6 = Some(version == "ipv6"),
                ("tcp_ts_tick_usecs", "1000") => self.checks_clock = true,
                ("mss" | "tolerance_usecs", _) => {}
                _ => return None,
            }
        } else if let Some(shell) = statement.strip_prefix('`') {
            self.sysctls.extend(sysctls(shell));
            let mtu = shell.split_once(" mtu ").and_then(|it| it.1.split_whitespace().next());
            self.mtu = self.mtu.or(mtu.and_then(number));
        } else if !statement.is_empty() {
            let (time, rest) =
                statement.split_at(statement.find(|it| !"0123456789.+~* \t".contains(it))?);
            let time = if time.trim() == "*" { None } else { Some(Time::parse(time)?) };
            self.events.push(Event { line, time, action: action(rest)? });
        }
        Some(())
    }
}

/// The assignments to names under `net.ipv4` in shell code.
pub fn sysctls(shell: &str) -> impl Iterator<Item = (String, String)> {
    let lines = shell.lines().filter(|line| !line.trim_start().starts_with('#'));
    let assignments =
        lines.flat_map(|line| line.split("net.ipv4.").skip(1).chain(line.split("/ipv4/").skip(1)));
    assignments.filter_map(|assignment| {
        let (name, rest) = assignment.split_once('=')?;
        let value = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split('"').next()?,
            None => rest.split([' ', '`']).next()?,
        };
        let word = |word: &str| match word.strip_prefix("$((") {
            Some(product) => {
                let factors = product.trim_end_matches(')').split('*').map(number::<u64>);
                factors.product::<Option<u64>>().map(|it| it.to_string())
            }
            None => Some(word.into()),
        };
        let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        let words: Vec<_> = value.split(' ').map(word).collect::<Option<_>>()?;
        is_plain.then(|| (name.into(), words.join(" ")))
    })
}

impl Time {
    fn parse(text: &str) -> Option<Self> {
        let micros = |text: &str| number(text).map(|it: f64| (it * 1e6).round() as Micros);
        let (start, end) = match text.split_once("...").or(text.split_once('~')) {
            Some((start, end)) => (start, Some(micros(end)?)),
            None => (text, None),
        };
        Some(Self { is_relative: text.starts_with('+'), start: micros(start)?, end })
    }
}

fn action(text: &str) -> Option<Action> {
    if let Some(code) = text.strip_prefix("%{") {
        return assertions(code).map(Action::Assert);
    }
    if let Some(report) = text.strip_prefix("< icmp") {
        let (mtu, quoted) = report.split_once("mtu")?.1.split_once('[')?;
        return Some(Action::TooBig { seq: number(quoted.split(':').next()?)?, mtu: number(mtu)? });
    }
    match text.split_at_checked(1)? {
        ("<", rest) => packet(rest).map(Action::Inbound),
        (">", rest) => packet(rest).map(Action::Outbound),
        _ => call(text),
    }
}

fn assertions(code: &str) -> Option<Vec<(Variable, u64)>> {
    let mut known = Vec::new();
    for assertion in code.split("assert ").skip(1) {
        let variable = match assertion.split_whitespace().next()? {
            "tcpi_snd_cwnd" => Variable::Cwnd,
            "tcpi_snd_mss" => Variable::Mss,
            "tcpi_bytes_received" => Variable::BytesReceived,
            _ => continue,
        };
        let value = assertion.split_once("==")?.1.split(',').next()?;
        let (whole, less) = value.split_once('-').unwrap_or((value, "0"));
        known.push((variable, number::<u64>(whole)? - number::<u64>(less)?));
    }
    Some(known)
}

fn packet(text: &str) -> Option<Packet> {
    let (fields, options) = text.split_once('<').unwrap_or((text, ">"));
    let mut words = fields.split_whitespace().peekable();
    let ecn = words.next_if_eq(&"[ect0]").map(|_| 2);
    let flag = |letter| match letter {
        '-' => Some(Flags::empty()),
        _ => "FSRP.?EW".find(letter).and_then(|bit| Flags::from_bits(1 << bit)),
    };
    let flags = words.next()?.chars().map(flag).collect::<Option<_>>()?;
    let (seq, len) = words.next()?.strip_suffix(')')?.split_once('(')?;
    let (seq, len) = (range(seq)?.0, number(len)?);
    let mut packet = Packet { flags, seq, len, ack: 0, window: None, ecn, options: None };
    while let Some(word) = words.next() {
        match word {
            "ack" => packet.ack = number(words.next()?)?,
            "win" => packet.window = Some(number(words.next()?)?),
            _ => return None,
        }
    }
    match options.trim().strip_suffix('>')? {
        "..." => {}
        listed => packet.options = Some(self::options(listed)?),
    }
    Some(packet)
}

fn options(text: &str) -> Option<Options> {
    let mut options = Options::default();
    for option in text.split(',') {
        match option.split_whitespace().collect::<Vec<_>>()[..] {
            [] | ["nop"] => {}
            ["mss", mss] => options.mss = Some(number(mss)?),
            ["wscale", shift] => options.window_shift = Some(number(shift)?),
            ["sackOK"] => options.sack_permitted = true,
            ["TS", "val", value, "ecr", echo] => {
                options.timestamps = Some((number(value)?, number(echo)?));
            }
            ["sack", ref blocks @ ..] => {
                options.sack = blocks.iter().copied().map(range).collect::<Option<_>>()?;
            }
            _ => return None,
        }
    }
    Some(options)
}

fn call(text: &str) -> Option<Action> {
    let (call, result) = text.rsplit_once('=')?;
    let (name, arguments) = call.trim().strip_suffix(')')?.split_once('(')?;
    let arguments: Vec<_> = arguments.split(',').map(str::trim).collect();
    let mut outcome = match result.split_whitespace().collect::<Vec<_>>()[..] {
        ["-1", errno, ..] => Err(errno.into()),
        [value] => Ok(number(value)?),
        _ => return None,
    };
    let call = match (name, &arguments[1..]) {
        ("socket", _) => return Some(Action::Call(outcome.ok()?, Call::Socket, Ok(0))),
        ("listen", [backlog]) => Call::Listen(number(backlog)?),
        ("accept", _) => Call::Accept,
        ("connect", _) => Call::Connect,
        ("write", ["...", len]) | ("send", ["...", len, "0"]) => Call::Write(number(len)?),
        ("read", ["...", len]) | ("recv", ["...", len, "0"]) => Call::Read(number(len)?),
        ("shutdown", ["SHUT_WR"]) => Call::Shutdown,
        ("close", []) => Call::Close,
        ("ioctl", ["SIOCINQ", count]) => {
            outcome = Ok(number(count)?);
            Call::Unread
        }
        ("setsockopt", [_, "SO_SNDBUF", size, _]) => Call::SendBuffer(number(size)?),
        ("setsockopt", [_, "SO_RCVBUF", size, _]) => Call::ReceiveBuffer(number(size)?),
        ("setsockopt", [_, "TCP_USER_TIMEOUT", time, _]) => Call::UserTimeout(number(time)?),
        // Listening binds, no call really blocks, and the last two only touch Linux's routes.
        ("bind", _)
        | ("fcntl", ["F_SETFL", _])
        | ("setsockopt", [_, "SO_REUSEADDR" | "IP_MTU_DISCOVER" | "IP_TOS", ..]) => {
            return Some(Action::Assert(Vec::new()));
        }
        _ => return None,
    };
    Some(Action::Call(number(arguments[0])?, call, outcome))
}

fn range(text: &str) -> Option<(u32, u32)> {
    let (start, end) = text.split_once(':')?;
    Some((number(start)?, number(end)?))
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.trim().trim_matches(['[', ']', '+']).parse().ok()
}
