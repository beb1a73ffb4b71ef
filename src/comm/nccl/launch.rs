//! What a launcher tells each process through its environment.

use std::str::FromStr;

use crate::{Error, Result, limits};

/// Each launcher's names for the rank, the number of ranks and the rank on this machine. A launcher
/// that may run inside another comes first, since it inherits the outer one's variables.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
    // SLURM_NTASKS is set in a batch script too, where only one process runs.
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

/// Together these tell one job from another. Restart counts and step ids would too, but they can
/// differ between the machines of one job.
const JOB_NAMES: [&str; 3] = ["TORCHELASTIC_RUN_ID", "PMIX_NAMESPACE", "SLURM_JOB_ID"];

/// PyTorch's store may hold `MASTER_PORT` itself, and other jobs the ports next to it.
const PORT_OFFSET: u16 = 1000;

/// One process's place in a job that torchrun, `srun` or `mpirun` started.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Launch {
    pub(super) rank: usize,
    pub(super) ranks: usize,
    pub(super) local_rank: usize,
    /// Where rank 0 listens. A single rank needs no such place.
    pub(super) address: Option<(String, u16)>,
    pub(super) job: String,
}

impl Launch {
    /// Reads the launcher's variables, `MASTER_ADDR` and `MASTER_PORT`.
    ///
    /// Ranks meet on `RINGATTN_PORT` if it is set, and else on `MASTER_PORT + 1000`.
    pub fn from_env() -> Result<Self> {
        Self::read(&|name| std::env::var(name).ok())
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.ranks
    }

    /// The rank among the processes on this machine: the GPU to open, if each sees them all.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    pub(super) fn read(variable: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let is_complete = |names: &[&str; 3]| names.iter().all(|name| variable(name).is_some());
        // `RANK` alone selects torchrun, so that a missing variable is an error. Moving on to the
        // next launcher would silently give the process another rank.
        let is_used = |names: &[&str; 3]| match names[0] {
            "RANK" => variable("RANK").is_some(),
            _ => is_complete(names),
        };
        let names = LAUNCHERS.into_iter().find(is_used).ok_or_else(|| {
            let advice = "use torchrun, srun or mpirun, or set RANK, WORLD_SIZE and LOCAL_RANK";
            Error::Unavailable(format!("a launcher's environment: {advice}"))
        })?;
        let [rank, ranks, local_rank] = names.map(|name| parse(variable, name, "a whole number"));
        let (rank, ranks, local_rank) = (rank?, ranks?, local_rank?);
        check_rank(names[0], rank, ranks)?;

        let mut address = None;
        if ranks > 1 {
            let host = parse(variable, "MASTER_ADDR", "the name or address of rank 0's machine")?;
            address = Some((host, port(variable)?));
        }
        let setting = |name: &str| Some(format!("{name}={}", variable(name)?));
        let identity = match setting("RINGATTN_JOB") {
            Some(chosen) => vec![chosen],
            None => JOB_NAMES.into_iter().filter_map(setting).collect(),
        };
        let job = Vec::from_iter([format!("{ranks} ranks")].into_iter().chain(identity)).join(", ");
        Ok(Self { rank, ranks, local_rank, address, job })
    }
}

pub(super) fn check_rank(name: &'static str, rank: usize, ranks: usize) -> Result<()> {
    if rank >= limits::check("ranks", ranks, limits::MAX_RANKS)? {
        return Err(Error::invalid(name, rank, format!("below the number of ranks, {ranks}")));
    }
    Ok(())
}

fn port(variable: &dyn Fn(&str) -> Option<String>) -> Result<u16> {
    let port =
        |name| parse(variable, name, "a port from 1 to 65535").map(std::num::NonZeroU16::get);
    if variable("RINGATTN_PORT").is_some() {
        return port("RINGATTN_PORT");
    }
    let master = port("MASTER_PORT")?;
    Ok(master.checked_add(PORT_OFFSET).unwrap_or_else(|| master - PORT_OFFSET))
}

fn parse<T: FromStr>(
    variable: &dyn Fn(&str) -> Option<String>,
    name: &'static str,
    expected: &str,
) -> Result<T> {
    let text = variable(name).filter(|text| !text.is_empty());
    let text = text.ok_or_else(|| Error::invalid(name, "not set", expected))?;
    text.parse().map_err(|_| Error::invalid(name, format!("`{text}`"), expected))
}
