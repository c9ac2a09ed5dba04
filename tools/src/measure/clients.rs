//! The clients that a server takes and refuses.

use serde::Serialize;

#[derive(Clone, Copy, Default, Serialize)]
pub struct ClientCounts {
    pub clients: u64,
    pub refused: u64,
}

impl ClientCounts {
    /// What a client is told when `--max-clients` are connected.
    pub fn full(max_clients: usize) -> String {
        format!(
            "the server is at its limit of {max_clients} clients: try later, or raise its --max-clients"
        )
    }

    pub fn row(self) -> [String; 2] {
        ["clients".into(), format!("{} served, {} refused", self.clients, self.refused)]
    }
}

/// A server's reason for a refusal, as far as it is safe to show on a terminal.
pub fn printable(said: &[u8]) -> String {
    said.iter().take_while(|it| matches!(it, b' '..=b'~')).map(|&it| char::from(it)).collect()
}
