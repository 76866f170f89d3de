# Finds the CUDA Toolkit, and chooses whether to build with it and for which GPUs.

NVCC ?= $(firstword $(shell command -v nvcc) $(wildcard /usr/local/cuda/bin/nvcc))
NVCC_RELEASE := $(if $(NVCC),$(shell $(NVCC) --version 2>/dev/null | sed -n 's/.*release \([0-9.]*\).*/\1/p'))
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -x '[0-9][0-9]*')
USABLE_GPUS := $(shell printf '%s\n' $(GPUS) | awk '$$1 >= 75' | sort -nu)

ifeq ($(NVCC_RELEASE),)
NVCC_PROBLEM := the GPU kernels need nvcc from the CUDA Toolkit 12.0 or later, on the PATH or named by NVCC
else ifeq ($(shell test $(basename $(NVCC_RELEASE)) -lt 12 && echo old),old)
NVCC_PROBLEM := the GPU kernels need CUDA 12.0 or later, and $(NVCC) is $(NVCC_RELEASE). Install a newer toolkit \
                (NVIDIA's, or conda-forge's cuda-toolkit), and set NVCC to its compiler
endif

# A wheel is often built away from the GPU that it is for.
ifeq ($(origin CUDA),undefined)
CUDA_PROBLEM := $(if $(USABLE_GPUS)$(filter python,$(MAKECMDGOALS)),$(NVCC_PROBLEM),the GPU kernels need compute capability 7.5 or later)
CUDA := $(if $(CUDA_PROBLEM),0,1)
$(if $(and $(GPUS),$(CUDA_PROBLEM),$(if $(MAKE_RESTARTS),,once)),$(info Building for the CPU only: $(CUDA_PROBLEM)))
endif

ifeq ($(CUDA),1)
$(if $(NVCC_PROBLEM),$(error CUDA=1, but $(NVCC_PROBLEM)))
NVCC_ARCHS := $(shell $(NVCC) --list-gpu-code | sed 's/sm_//' | sort -n)
# A GPU that is newer than nvcc gets PTX for the nearest older one, which its driver compiles.
nearest_arch = $(lastword $(shell printf '%s\n' $(NVCC_ARCHS) | awk '$$1 <= $(1)'))
GPU_ARCHS := $(foreach gpu,$(USABLE_GPUS),$(or $(filter $(gpu),$(NVCC_ARCHS)),$(call nearest_arch,$(gpu))-virtual))
CUDA_ARCHS ?= $(or $(GPU_ARCHS),75 80 90)
UNKNOWN_ARCHS := $(filter-out $(shell printf '%s\n' $(NVCC_ARCHS) | awk '$$1 >= 75') 90a,$(CUDA_ARCHS:-virtual=))
$(if $(UNKNOWN_ARCHS),$(error CUDA_ARCHS has $(UNKNOWN_ARCHS), but spool needs 75 or more, and CUDA $(NVCC_RELEASE) \
                              knows $(NVCC_ARCHS). For a newer GPU install a newer toolkit, or give \
                              $(lastword $(NVCC_ARCHS))-virtual, which its driver compiles))

# Hopper's own code needs the target 90a. The last architecture also goes in as PTX, for GPUs that are newer.
MACHINE_ARCHS := $(patsubst 90,90a,$(filter-out %-virtual,$(CUDA_ARCHS)))
PTX_ARCHS := $(sort $(patsubst %-virtual,%,$(filter %-virtual,$(CUDA_ARCHS)) $(lastword $(CUDA_ARCHS))))
GENCODE := $(foreach arch,$(MACHINE_ARCHS),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
           $(foreach arch,$(PTX_ARCHS),-gencode=arch=compute_$(arch),code=compute_$(arch))

# NVIDIA's layout, or conda's. Debian's and Ubuntu's toolkit lies where the compiler and the linker look anyway, and
# naming /usr/include again would break the C++ library's #include_next.
CUDA_HOME ?= $(abspath $(dir $(realpath $(shell command -v $(NVCC))))..)
toolkit_folder = $(patsubst %/,%,$(dir $(firstword $(wildcard $(foreach file,$(1),$(CUDA_HOME)/$(file) \
                                                                                  $(CUDA_HOME)/targets/*/$(file))))))
CUDA_CFLAGS := $(addprefix -isystem ,$(filter-out /usr/include,$(call toolkit_folder,include/cuda_runtime.h)))
CUDA_LIBDIR := $(call toolkit_folder,lib64/libcudart_static.a lib/libcudart_static.a)
# The static runtime looks for the driver only when asked, so this build also runs where there is none.
CUDA_LIBS := $(foreach folder,$(CUDA_LIBDIR),-L$(folder) -Wl,-rpath,$(folder)) -lcublasLt -lcudart_static -ldl -lrt -lstdc++
endif
