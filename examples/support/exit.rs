//! How the examples end.

use std::process::ExitCode;

/// A failure is one line on standard error, and status 1.
pub fn report(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
