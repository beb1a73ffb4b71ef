//! Reading each launcher's environment.

use super::*;

pub(super) fn read(variables: &[(&str, impl ToString)]) -> Result<Launch> {
    Launch::read(&|name| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_string()))
}

fn parse(text: &str) -> Result<Launch> {
    read(&Vec::from_iter(text.split_whitespace().filter_map(|pair| pair.split_once('='))))
}

const MASTER: &str = "MASTER_ADDR=head MASTER_PORT=29500";
const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1";
const OUTER_SRUN: &str = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0";

#[test]
fn each_launcher_is_understood_and_the_innermost_wins() {
    for launcher in [
        TORCHRUN,
        "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1",
        "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1",
        "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 PMI_RANK=5 PMI_SIZE=8",
    ] {
        let launch = parse(&format!("{launcher} {OUTER_SRUN} {MASTER}")).unwrap();
        assert_eq!((launch.rank(), launch.size(), launch.local_rank()), (5, 8, 1));
        assert_eq!(launch.address, Some(("head".into(), 30500)));
    }
    assert_eq!(parse("RANK=0 WORLD_SIZE=1 LOCAL_RANK=0").unwrap().address, None);
}

#[test]
fn the_port_stays_clear_of_torch_s() {
    let port = |extra| parse(&format!("{extra} {TORCHRUN} {MASTER}")).unwrap().address.unwrap().1;
    assert_eq!(port("MASTER_PORT=65000"), 64000);
    assert_eq!(port("RINGATTN_PORT=7"), 7);
}

#[test]
fn a_bad_environment_names_the_variable() {
    assert_says(&parse(""), &["torchrun, srun or mpirun"]);
    assert_says(&parse("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0"), &["srun"]);
    assert_says(&parse(&format!("RANK=0 {OUTER_SRUN} {MASTER}")), &["WORLD_SIZE is not set"]);
    assert_says(&parse(TORCHRUN), &["MASTER_ADDR is not set"]);
    for (fault, words) in [
        ("RANK=8", "RANK is 8"),
        ("RANK=-1", "RANK is `-1`"),
        ("WORLD_SIZE=999999", "past the limit"),
        ("MASTER_PORT=0", "MASTER_PORT is `0`"),
        ("RINGATTN_PORT=65536", "RINGATTN_PORT is `65536`"),
    ] {
        assert_says(&parse(&format!("{fault} {TORCHRUN} {MASTER}")), &[words]);
    }
}

#[test]
fn a_job_is_known_by_what_all_its_machines_share() {
    let job = |extra| parse(&format!("{extra} {TORCHRUN} {MASTER}")).unwrap().job;
    assert_ne!(job("SLURM_JOB_ID=1"), job("SLURM_JOB_ID=2"));
    assert_eq!(job("TORCHELASTIC_RESTART_COUNT=0"), job("TORCHELASTIC_RESTART_COUNT=1"));
    assert_eq!(job("RINGATTN_JOB=a SLURM_JOB_ID=1"), job("RINGATTN_JOB=a SLURM_JOB_ID=2"));
}
