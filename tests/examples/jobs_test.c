// Jobs of several ranks under mpirun, on this machine. The suite is built with MPI=1.
#include "tests/examples/training_commands.h"
#include "tests/support/shell.h"
#include "tests/support/support.h"

// Takes the number of ranks next. A job that hangs ends with the status 124.
#define MPIRUN_OVER(transport)                                                                                        \
    "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMP_NUM_THREADS=1 timeout 100 mpirun --oversubscribe " \
    "--bind-to none --mca oob_tcp_if_include lo --mca btl_tcp_if_include lo --mca pml ob1 --mca btl self," transport  \
    " -n "
#define MPIRUN MPIRUN_OVER("vader")
// Counts the ranks that print the same line, and so hold the same bits.
#define ALIKE " >out && uniq -c out"

#define HALF_ON_TWO MPIRUN "2 " SUDOKU_TRAIN "--steps 8 --stop-at 3 --out w >out && "
#define JOINED_LOSSES(ranks, batch)                                                                            \
    MPIRUN ranks " " GPT2_TRAIN                                                                                \
                 "--in-order --precision f32 --steps 9 --lr 0.02 --out o --log l --log-every 1 --batch " batch \
                 " >out && cut -d, -f4,5 --output-delimiter=' ' l | tail -n +2"
// Of the loss and the gradient's norm, at each of the steps.
#define SAME_LOSSES "awk '($1 - $3)^2 + ($2 - $4)^2 < 1e-9 { same++ } END { exit same != 9 }'"
// Each rank notes its process id, and the job saves after every step.
#define ENDLESS                                                              \
    MPIRUN "2 sh -c 'echo $$ >pid.$OMPI_COMM_WORLD_RANK; exec " SUDOKU_TRAIN \
           "--steps 100000000 --save-every 0.000001 --out w' >out 2>&1 & " UNTIL("test -e w")
#define GOES_ON SUDOKU_TRAIN "--resume w --out w --stop-at 1 2>&1 | grep 'it is at step'"

static const shell_case on_cpu[] = {
    {MPIRUN "2 rank plain cpu" ALIKE, 0, "2 mpi, ranks add up to 1, bits "},
    {MPIRUN "3 rank plain cpu" ALIKE, 0, "3 mpi, ranks add up to 3, bits "},
    {MPIRUN_OVER("tcp") "3 rank nested cpu" ALIKE, 0, "3 mpi, ranks add up to 3, bits "},
    {MPIRUN "3 rank other-module cpu", 1, "ranks_broadcast: 1 of 3 ranks have another module than rank 0"},
    {MPIRUN "2 rank error cpu", 1, "rank 1: matmul: [2, 3] x [2, 3]"},
    {MPIRUN "2 rank killed cpu", 128 + 9, "rank 1"},
    {MPIRUN "2 rank stalled cpu", 1, "another rank did not answer in 1 s"},

    {MPIRUN "2 " SUDOKU_TRAIN "--steps 8 --out v >out && grep -c saved out && " HALF_ON_TWO MPIRUN
            "2 sudoku train --device cpu --resume w --out w >out && cmp v w",
     0, "1\n"},
    {HALF_ON_TWO SUDOKU_TRAIN "--resume w --out v --batch 4 && " SUDOKU_TRAIN "--resume w --out w", 0,
     "w after 8 steps"},
    {HALF_ON_TWO MPIRUN "3 " SUDOKU_TRAIN "--resume w --out w", 0, "3 ranks, over mpi\nresuming w after step 3\n"},
    // If the ranks stopped after different steps, one would wait in vain.
    {TEXT_FILE MPIRUN "3 " TEXT_TRAIN "--seconds 0.3 --save-every 0.05 --timeout 20", 0, "held out: "},
    {IF_GPT2 TEXT_FILE JOINED_LOSSES("1", "6") " >one && " JOINED_LOSSES("3", "2") " | paste one - | " SAME_LOSSES, 0,
     ""},
    {ENDLESS "kill -USR1 $(cat pid.1); wait $!; echo status $? && " GOES_ON, 0, "status 138"},
    {ENDLESS "kill -KILL $(cat pid.1); wait $!; echo status $? && " GOES_ON, 0, "status 137"},
};

#define ONE_GPU "export CUDA_VISIBLE_DEVICES=$(echo ${CUDA_VISIBLE_DEVICES:-0} | cut -d, -f1); "
// NCCL takes two ranks on one GPU if they seem to be on two machines.
#define APART(command) \
    ONE_GPU MPIRUN "2 sh -c 'NCCL_HOSTID=$OMPI_COMM_WORLD_RANK NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket exec " command "'"

static const shell_case on_gpu[] = {
    {MPIRUN "1 rank plain cuda", 0, ", ranks add up to 0, bits "},
    {ONE_GPU MPIRUN "2 rank nested cuda" ALIKE, 0, "2 mpi, ranks add up to 1, bits "},
    {MPIRUN "2 rank plain cuda" ALIKE, 0, "      2 "},  // over NCCL, given two GPUs
    {APART("rank plain cuda") ALIKE, 0, "      2 "},
    {APART("rank stalled cuda"), 1, "another rank did not answer"},
    {IF_GPT2 TEXT_FILE JOINED_LOSSES("1", "6") " >one && " JOINED_LOSSES("2", "3") " | paste one - | " SAME_LOSSES, 0,
     ""},
};

START_TEST(cpu_job) {
    use_device_in_shell();
    assert_shell_case(on_cpu[_i]);
}
END_TEST

START_TEST(gpu_job) {
    use_device_in_shell();
    assert_shell_case(on_gpu[_i]);
}
END_TEST

void add_tests(void) {
    add_cpu_test(cpu_job, sizeof on_cpu / sizeof *on_cpu);
    add_gpu_test(gpu_job, sizeof on_gpu / sizeof *on_gpu);
}
