#!/bin/sh
# Runs a command beside a one-node Slurm of its own: with_slurm.sh FOLDER COMMAND...
# As at many sites, it kills a step's tasks when one of them fails.
# It needs root. Its namespaces keep Slurm off the network, and end it with the command.
set -eu
if [ "$$" != 1 ]; then
  exec unshare --net --uts --pid --fork --kill-child --mount-proc sh "$0" "$@"
fi
folder=$1
shift
hostname localhost
ip link set lo up
# Slurm looks its node up only in address families that some other interface has.
ip link add first type veth peer name second
ip address add 192.0.2.1/32 dev first
export SLURM_CONF="$folder/slurm.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
MpiDefault=none
KillOnBadExit=1
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$folder
SlurmdSpoolDir=$folder
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
CONF
slurmctld -D >"$folder/slurmctld.log" 2>&1 &
slurmd -D >"$folder/slurmd.log" 2>&1 &
for _ in $(seq 60); do
  [ "$(sinfo -h -o %t 2>/dev/null)" = idle ] && break
  sleep 0.5
done
"$@"
