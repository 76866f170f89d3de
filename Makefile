# make            the libraries, the examples, build/replay and build/bench
# make test       the Check suites; also make fuzz and make coverage
# make run        trains a sudoku solver for three minutes, and shows its answers
# make python     the C module of spool_torch, which `pip install .` builds by itself
# make install | uninstall | dist     with PREFIX=/usr/local and DESTDIR=
#
# CUDA=1 | 0 | emulated   by default 1 where nvcc and a GPU are present; `emulated` runs the GPU kernels on the CPU
# CUDA_ARCHS="80 90"      by default the GPU that is present, or 75, 80 and 90; 80-virtual is PTX alone
# WEBGPU=1                GPUs through Vulkan, Metal or Direct3D; wgpu-native is fetched unless found, or WGPU_HOME=DIR
# BLAS=openblas           CPU matmul through a CBLAS: a pkg-config name, or BLAS=1 with BLAS_CFLAGS and BLAS_LIBS
# MPI=1                   training in many processes: Open MPI, and with CUDA=1 also NCCL (NCCL_HOME=DIR, or NCCL=0)
# NATIVE=1                CPU kernels for this CPU alone, which builds sooner
# SANITIZE=address,undefined    WERROR=1    BUILD=build

BUILD ?= build
VERSION := $(shell awk '/define SP_VERSION_/ { printf "%s%s", dot, $$3; dot = "." }' nn/spool.h)
# It goes up with any change that a compiled program would notice, such as a new field in a public struct.
SOVERSION := 1
ifeq ($(origin CC),default)
CC := gcc
endif
CFLAGS ?= -O2 -g1
KERNEL_OPTIMIZATION ?= -O3
MAKEFLAGS += --no-builtin-rules $(if $(MAKELEVEL:0=),,-j$(shell nproc 2>/dev/null || getconf _NPROCESSORS_ONLN))
.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.SECONDEXPANSION:

# ---- Configuration ----

include packaging/cuda.mk

WARNINGS := -Wall -Wextra $(if $(WERROR),-Werror)
SANITIZERS := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
C_FLAGS = -std=c11 -D_GNU_SOURCE -fopenmp -fPIC -fvisibility=hidden $(WARNINGS) $(SANITIZERS) $(CFLAGS) $(DEPS_CFLAGS)
PUBLIC_HEADERS := $(wildcard $(foreach folder,tensor autograd autograd/* autograd/ops/* nn nn/*,$(folder)/spool*.h))
PUBLIC_INCLUDES := $(addprefix -I,$(sort $(dir $(PUBLIC_HEADERS))))
INCLUDES := -I. $(PUBLIC_INCLUDES)
LIBS = $(DEPS_LDFLAGS) $(JANSSON_LIBS) -fopenmp -lm -ldl $(BACKEND_LIBS) $(LIBZIP_PATH) $(WGPU_LIBS) $(WGPU_PATH)

SOURCES := $(wildcard tensor/*.c kernels/*.c autograd/*.c autograd/*/*.c autograd/ops/*/*.c nn/*.c nn/*/*.c) \
           tensor/drivers/cpu.c kernels/cpu/backend.c kernels/cpu/threads.c kernels/collectives/communicator.c
CUDA_SOURCES := kernels/cuda/table.c $(wildcard tensor/drivers/cuda*.c* kernels/cuda/*.cu kernels/cuda/*/*.cu)

ifeq ($(CUDA),1)
SOURCES += $(CUDA_SOURCES)
INCLUDES += -DSPOOL_CUDA $(CUDA_CFLAGS)
BACKEND_LIBS += $(CUDA_LIBS)
COMPILE_CUDA = $(NVCC) -std=c++17 -O3 $(GENCODE) $(if $(WERROR),-Werror=all-warnings) $(NVCCFLAGS) \
               -Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wno-psabi
else ifeq ($(CUDA),emulated)
SOURCES += $(CUDA_SOURCES) $(wildcard tests/emulator/*.cpp)
INCLUDES := -Itests/emulator $(INCLUDES) -DSPOOL_CUDA
BACKEND_LIBS += -lstdc++ -fsanitize=alignment
COMPILE_CUDA = $(CXX) -std=c++17 -O1 -g1 -fPIC -fno-strict-aliasing -fwrapv -Wno-unknown-pragmas $(SANITIZERS) -x c++ \
               $(if $(filter %.cu,$<),-fsanitize=alignment -fno-sanitize-recover=alignment)
endif

include packaging/webgpu.mk

TARGET := $(shell $(CC) -dumpmachine)
F32_VARIANTS := plain $(if $(filter x86_64%,$(TARGET)),avx2 avx512)
ifeq ($(NATIVE),1)
F32_VARIANTS := plain
# Tuned for Intel's cores, the compiler would leave AVX-512's upper halves idle.
ISA_plain := -march=native $(if $(filter x86_64%,$(TARGET)),-mprefer-vector-width=512)
INCLUDES += -DSPOOL_NATIVE
endif

ifneq ($(BLAS),)
BLAS_CFLAGS ?= $(shell pkg-config --cflags $(BLAS))
BLAS_LIBS ?= $(shell pkg-config --libs $(BLAS))
INCLUDES += -DSPOOL_CBLAS $(BLAS_CFLAGS)
BACKEND_LIBS += $(BLAS_LIBS)
endif

ifeq ($(MPI),1)
MPI_CFLAGS ?= $(patsubst -I%,-isystem %,$(shell mpicc --showme:compile 2>/dev/null))
MPI_LIBS ?= $(shell mpicc --showme:link 2>/dev/null)
$(if $(MPI_LIBS),,$(error MPI=1 needs Open MPI, with mpicc on the PATH. Install libopenmpi-dev (Debian, Ubuntu), \
                          openmpi-devel (Fedora; then module load mpi), or openmpi (Arch, conda-forge)))
SOURCES += kernels/collectives/mpi.c
LINK_CFLAGS := -DSPOOL_MPI $(MPI_CFLAGS)
BACKEND_LIBS += $(MPI_LIBS)
ifeq ($(CUDA)$(filter 0,$(NCCL)),1)
NCCL_HOME ?= $(patsubst %/include/nccl.h,%,$(firstword $(wildcard $(CUDA_HOME:=/include/nccl.h) /usr/include/nccl.h)))
$(if $(NCCL_HOME),,$(error MPI=1 with CUDA needs NCCL. Install libnccl-dev, or name its folder as NCCL_HOME=DIR; \
                           with NCCL=0, GPUs exchange through MPI))
SOURCES += kernels/collectives/nccl.c
LINK_CFLAGS += -DSPOOL_NCCL -idirafter $(NCCL_HOME)/include
BACKEND_LIBS += -L$(NCCL_HOME)/lib -Wl,-rpath,$(NCCL_HOME)/lib -l:libnccl.so.2
endif
endif

# Check, Jansson and the optional libraries: the system's, or unpacked into .deps/. A new configuration rebuilds everything.
ifneq ($(MAKECMDGOALS),clean)
include $(if $(filter-out python,$(or $(MAKECMDGOALS),all)),$(BUILD)/dependencies.mk,$(wildcard $(BUILD)/dependencies.mk))
CONFIGURATION := $(CC) $(C_FLAGS) $(INCLUDES) $(COMPILE_CUDA) $(KERNEL_OPTIMIZATION)
$(shell mkdir -p $(BUILD); echo '$(CONFIGURATION)' | cmp -s - $(BUILD)/configuration || \
        echo '$(CONFIGURATION)' >$(BUILD)/configuration)
$(shell echo '$(LINK_CFLAGS)' | cmp -s - $(BUILD)/links || echo '$(LINK_CFLAGS)' >$(BUILD)/links)
endif
$(BUILD)/dependencies.mk: packaging/dependencies
	@mkdir -p $(@D)
	@CC='$(CC)' sh $< >$@

# ---- The library ----

# Each CPU kernel is compiled once for each variant of kernels/cpu/real.h.
CPU_KERNELS := $(filter-out %/backend %/threads,$(basename $(wildcard kernels/cpu/*.c kernels/cpu/*/*.c)))
INTEGER_KERNELS := $(addprefix kernels/cpu/,pointwise reduce statistics sort index random table)
IS_CLANG := $(findstring clang,$(shell $(CC) --version))
KERNEL_FLAGS := $(KERNEL_OPTIMIZATION) -fno-math-errno -fno-trapping-math -ffp-contract=fast -fwrapv
# clang warns of each `omp simd` loop that stays scalar, as those that divide integers must.
KERNEL_FLAGS += $(if $(IS_CLANG),-Wno-pass-failed)
# On aarch64, gcc's first scheduler loads all of a tile's factors at once, and its sums then spill from NEON's registers.
KERNEL_FLAGS += $(if $(filter aarch64%,$(TARGET)),$(if $(IS_CLANG),,-fno-schedule-insns))
# UBSan's checks of each pointer make the unrolled loops take minutes to compile, and find little that ASan does not.
KERNEL_FLAGS += $(if $(SANITIZE),-fno-sanitize=null -fno-sanitize=pointer-overflow -fno-sanitize=object-size \
                                 -fno-sanitize=alignment)
ISA_avx2 := -mavx2 -mfma -mbmi2 -mpopcnt
ISA_f64_avx2 := $(ISA_avx2)
ISA_avx512 := $(ISA_avx2) -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512

objects = $(patsubst %,$(BUILD)/obj/%.o,$(1))
OBJECTS := $(call objects,$(SOURCES) $(INTEGER_KERNELS:=.i64) $(if $(filter avx2,$(F32_VARIANTS)),kernels/cpu/pointwise.f64_avx2) \
                          $(foreach variant,$(F32_VARIANTS) f64,$(CPU_KERNELS:=.$(variant))))

define cpu_variant
$(BUILD)/obj/%.$(1).o: %.c $(BUILD)/configuration
	@mkdir -p $$(@D)
	$$(CC) $$(C_FLAGS) $$(KERNEL_FLAGS) $$(ISA_$(1)) -DSPK_VARIANT=$(1) -DSPK_VARIANT_$(1) $$(INCLUDES) -MMD -MP -c $$< -o $$@
endef
$(foreach variant,plain avx2 avx512 f64 f64_avx2 i64,$(eval $(call cpu_variant,$(variant))))

$(BUILD)/obj/%.c.o: %.c $(BUILD)/configuration
	@mkdir -p $(@D)
	$(CC) $(C_FLAGS) $(INCLUDES) -MMD -MP -c $< -o $@

$(BUILD)/obj/%.cu.o: %.cu $(BUILD)/configuration
	@mkdir -p $(@D)
	$(COMPILE_CUDA) $(INCLUDES) -MMD -MP -c $< -o $@

$(BUILD)/obj/%.cpp.o: %.cpp $(BUILD)/configuration
	@mkdir -p $(@D)
	$(COMPILE_CUDA) -O2 $(INCLUDES) -MMD -MP -c $< -o $@

# Switching MPI on or off recompiles only these.
MPI_OBJECTS := $(call objects,$(wildcard kernels/collectives/*.c) tests/rank/main.c)
$(MPI_OBJECTS): C_FLAGS += $(LINK_CFLAGS)
$(MPI_OBJECTS): $(BUILD)/links

# A libzip that was unpacked is found by a run path. Under a sanitizer, dlopen heeds only the older kind.
$(call objects,nn/formats/zip_file.c): C_FLAGS += $(LIBZIP_CFLAGS)
$(call objects,nn/formats/zip_file.c): $(BUILD)/dependencies.mk
ifneq ($(OWN_LIBZIP),)
LIBZIP_PATH := -Wl,-rpath,'$(CURDIR)/$(dir $(OWN_LIBZIP))' $(if $(SANITIZE),-Xlinker --disable-new-dtags)
$(BUILD)/libspool.so: private LIBZIP_PATH := -Wl,-rpath,'$$ORIGIN/spool'
endif

# DLPack is optional: its header is the system's, or in a folder such as conda-forge's package gives.
DLPACK_HOME ?= $(firstword $(wildcard .deps/dlpack) $(CONDA_PREFIX))
DLPACK_HEADER := $(wildcard $(DLPACK_HOME:=/include/dlpack/dlpack.h))
DLPACK_OBJECTS := $(call objects,autograd/ops/dlpack.c tests/tensor/dlpack_test.c)
$(DLPACK_OBJECTS): C_FLAGS += $(if $(DLPACK_HEADER),-idirafter $(DLPACK_HOME)/include)
$(DLPACK_OBJECTS): $(BUILD)/dlpack
$(BUILD)/dlpack: always
	@echo '$(DLPACK_HEADER)' | cmp -s - $@ || echo '$(DLPACK_HEADER)' >$@

$(BUILD)/libspool.a: $(OBJECTS)
	@rm -f $@
	@$(AR) rcs $@ $^

# It is never unloaded, since it cleans up after each thread that ends. Libraries that were unpacked go beside it.
OWN_JANSSON := $(patsubst %.a,%,$(filter %.a,$(JANSSON_LIBS)))
ifneq ($(OWN_JANSSON),)
$(BUILD)/libspool.so: JANSSON_LIBS = $(OWN_JANSSON).so.4 -Wl,-rpath,'$$ORIGIN/spool'
endif
ifneq ($(OWN_WGPU),)
$(BUILD)/libspool.so: private WGPU_PATH := -Wl,-rpath,'$$ORIGIN'
endif
ifeq ($(findstring darwin,$(TARGET)),)
SHARED_FLAGS := -Wl,-soname,libspool.so.$(SOVERSION),-z,nodelete -Wl,--version-script,packaging/exports.map
else
SHARED_FLAGS := -Wl,-install_name,@rpath/libspool.so.$(SOVERSION)
endif
$(BUILD)/libspool.so: $(OBJECTS) packaging/exports.map
	@$(if $(OWN_JANSSON),install -D -t $(BUILD)/spool $(OWN_JANSSON).so.4)
	@$(if $(OWN_LIBZIP),install -D -t $(BUILD)/spool $(OWN_LIBZIP))
	@$(if $(OWN_WGPU),install -t $(BUILD) $(OWN_WGPU))
	@$(CC) -shared $(SANITIZERS) $(LDFLAGS) $(SHARED_FLAGS) $(OBJECTS) $(LIBS) -o $@.$(SOVERSION)
	ln -sf libspool.so.$(SOVERSION) $@

# The public headers, side by side as programs see them.
HEADERS := $(addprefix $(BUILD)/include/,$(notdir $(PUBLIC_HEADERS)))
$(BUILD)/include/%.h: $$(filter $$(addsuffix $$*.h,$(dir $(PUBLIC_HEADERS))),$(PUBLIC_HEADERS))
	@mkdir -p $(@D)
	@cp $< $@

# ---- Programs ----

CLI := $(call objects,$(wildcard examples/cli/*.c))
TRAINING := $(call objects,$(wildcard examples/training/*.c))
SUDOKU := $(call objects,$(wildcard examples/sudoku/*.c examples/sudoku/*/*.c)) $(TRAINING)
TEXT := $(call objects,$(wildcard examples/text/*.c)) $(TRAINING)
LM := $(call objects,$(wildcard examples/lm/*.c examples/huggingface/*.c))
LM_MODEL := $(call objects,$(patsubst %,examples/lm/%.c,model attention gpt2 llama projection rope selector decoder))
TOKENIZER_CFLAGS := $(PCRE2_CFLAGS) $(UTF8PROC_CFLAGS)
TOKENIZER_LIBS := $(and $(PCRE2_LIBS),$(UTF8PROC_LIBS),$(PCRE2_LIBS) $(UTF8PROC_LIBS))
PROGRAMS := first custom_op classify pinn sudoku text replay resnet bench $(if $(TOKENIZER_LIBS),lm gpt2) $(if $(LINK_CFLAGS),rank)
PROGRAMS += $(if $(ZLIB_LIBS),images)

$(BUILD)/first: $(call objects,examples/first.c)
$(BUILD)/custom_op: $(call objects,examples/custom_op/main.c examples/cli/flags.c $(if $(COMPILE_CUDA),examples/custom_op/arctan.cu))
$(BUILD)/classify: $(call objects,examples/classify/main.c) $(CLI)
$(BUILD)/pinn: $(call objects,examples/pinn.c) $(CLI)
$(BUILD)/sudoku: $(SUDOKU) $(CLI)
$(BUILD)/text: $(TEXT) $(CLI)
$(BUILD)/replay: $(call objects,$(wildcard tests/replay/*.c) tests/support/strided_copy.c) $(CLI)
$(BUILD)/resnet: $(call objects,tests/resnet/main.c)
$(BUILD)/rank: $(call objects,tests/rank/main.c)
$(BUILD)/bench: $(call objects,$(wildcard bench/*.c)) $(LM_MODEL) $(CLI)
$(addprefix $(BUILD)/,$(PROGRAMS)): $(BUILD)/libspool.a
	$(CC) $(SANITIZERS) $(LDFLAGS) $(filter %.o,$^) $(BUILD)/libspool.a $(LIBS) -o $@

# Programs see the public headers only.
USER_OBJECTS := $(call objects,$(wildcard examples/*.c examples/*/*.c examples/*/*/*.c examples/*/*.cu bench/*.c \
                                         tests/replay/*.c tests/resnet/*.c))
$(USER_OBJECTS): INCLUDES := $(filter-out $(PUBLIC_INCLUDES),$(INCLUDES)) -I$(BUILD)/include
$(USER_OBJECTS): $(HEADERS)

# The language models' tokenizer needs PCRE2 and utf8proc. Without them the rest is still built.
ifneq ($(TOKENIZER_LIBS),)
$(BUILD)/lm $(BUILD)/gpt2: $(LM) $(TRAINING) $(CLI)
$(BUILD)/lm $(BUILD)/gpt2: private LIBS += $(TOKENIZER_LIBS)
$(LM): INCLUDES += $(TOKENIZER_CFLAGS)
$(addprefix $(BUILD)/tests/examples/,gpt2/gpt2_test lm/lm_test outputs_test runs_test jobs_test): | $(BUILD)/lm $(BUILD)/gpt2
else
all test $(BUILD)/lm $(BUILD)/gpt2: no-tokenizer
$(BUILD)/lm $(BUILD)/gpt2: ; @false
no-tokenizer:
	@echo "Without PCRE2 and utf8proc, $(BUILD)/lm, $(BUILD)/gpt2 and their tests are left out. To get them, install" \
	      "libpcre2-dev libutf8proc-dev (Debian, Ubuntu), pcre2-devel utf8proc-devel (Fedora), pcre2 libutf8proc (Arch)" \
	      "or pcre2-dev utf8proc-dev (Alpine), and delete $(BUILD)/dependencies.mk." >&2
endif

# So it is with zlib, which reads gzipped images.
ifneq ($(ZLIB_LIBS),)
$(BUILD)/images: $(call objects,examples/images/main.c) $(CLI)
$(BUILD)/images: private LIBS += $(ZLIB_LIBS)
$(call objects,examples/images/main.c): INCLUDES += $(ZLIB_CFLAGS)
$(BUILD)/tests/examples/images_test: | $(BUILD)/images
else
all test $(BUILD)/images: no-zlib
$(BUILD)/images: ; @false
no-zlib:
	@echo "Without zlib, $(BUILD)/images and its tests are left out. To get them, install zlib1g-dev (Debian, Ubuntu)," \
	      "zlib-devel (Fedora), zlib (Arch) or zlib-dev (Alpine), and delete $(BUILD)/dependencies.mk." >&2
endif

all: $(BUILD)/libspool.a $(BUILD)/libspool.so $(addprefix $(BUILD)/,$(PROGRAMS))

run: $(BUILD)/sudoku
	$(BUILD)/sudoku train --preset quick --seconds 180 --out $(BUILD)/sudoku.safetensors
	$(BUILD)/sudoku solve --weights $(BUILD)/sudoku.safetensors --show examples/sudoku/famous.txt

clean:
	rm -rf $(BUILD)

include tests/tests.mk packaging/install.mk python/python.mk

.PHONY: always all run clean no-tokenizer no-zlib
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
