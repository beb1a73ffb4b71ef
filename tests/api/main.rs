//! The promises of the API that are not about numbers: errors, limits, soundness and traffic.

mod arbitrary;
mod bad_input;
mod fixture;
mod limits;
mod masks;
mod origins;
mod planning;
mod sharding;
mod soundness;
mod traffic;
