#!/usr/bin/env bash
# Start a one-node Slurm on loopback, with one pretended GPU, for the opt-in test.
# Run it as root on a Debian machine or container that you can spare.
set -euo pipefail
if [[ -e /etc/slurm/slurm.conf ]] && ! grep -qx ClusterName=gaitlib /etc/slurm/slurm.conf; then
    echo "This machine already has a Slurm configuration, which stays as it is." >&2
    exit 1
fi
apt-get install -y -qq slurmctld slurmd slurm-client munge
host=$(hostname -s)
# It must be at the default path, because SLURM_CONF does not reach the jobs.
cat >/etc/slurm/slurm.conf <<END
ClusterName=gaitlib
SlurmctldHost=$host(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MinJobAge=86400
SlurmUser=root
StateSaveLocation=/var/lib/slurm/slurmctld
SlurmdSpoolDir=/var/lib/slurm/slurmd
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
GresTypes=gpu
ReturnToService=2
NodeName=$host NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000 Gres=gpu:1
PartitionName=main Nodes=ALL Default=YES State=UP
END
echo "Name=gpu File=/dev/null" >/etc/slurm/gres.conf
install -d -o munge /run/munge
munge -n >/dev/null 2>&1 || runuser -u munge -- munged
slurmctld
slurmd
echo "Slurm is running. Stop it with: scontrol shutdown"
