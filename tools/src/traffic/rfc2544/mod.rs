//! The benchmarks of RFC 2544, section 26, and their report.

mod forecast;
pub mod page;
pub mod results;
pub mod suite;
