#!/usr/bin/env bash
# A two-node Slurm cluster on loopback, with all its state in $1. Run it as root inside `unshare --net`.
# A third node declares no memory, and only queues jobs.
set -euo pipefail
dir=$1
ip link set lo up
ip addr add 127.0.0.2/8 dev lo  # with only 127.0.0.1, address look-ups fail
head -c 1024 /dev/urandom > "$dir/munge.key"
chmod 600 "$dir/munge.key"
mkdir -p "$dir"/{state,spool-n1,spool-n2}
cat > "$dir/slurm.conf" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
# A requeued job cannot start until its old credential expires, which by default takes two minutes.
AuthInfo=socket=$dir/munge.sock,cred_expire=20
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
NodeName=n1 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=64000
NodeName=n2 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=64000
NodeName=n3 NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 Port=17003 CPUs=1 State=DRAIN
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=no-memory Nodes=n3 State=UP
CONF
export SLURM_CONF=$dir/slurm.conf
munged -F -f -S "$dir/munge.sock" --key-file "$dir/munge.key" --pid-file "$dir/munge.pid" --seed-file "$dir/munge.seed" &
until [ -S "$dir/munge.sock" ]; do sleep 0.1; done
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
wait
