# WEBGPU=1: finding wgpu-native, and embedding the shaders.

WEBGPU_SWITCHED := $(patsubst %,$(BUILD)/obj/%.c.o,tensor/device kernels/table)
ifeq ($(WEBGPU)$(filter clean,$(MAKECMDGOALS)),1)
WGPU := $(shell sh packaging/wgpu $(WGPU_HOME))
$(if $(wildcard $(WGPU)/include/wgpu.h),,$(error WEBGPU=1 needs \
    wgpu-native 29, which $(if $(WGPU_HOME),is not in $(WGPU_HOME),could not be found or fetched with pip). \
    Name the folder that holds its include/wgpu.h and lib/ as WGPU_HOME=DIR))
OWN_WGPU := $(wildcard $(WGPU)/lib/libspool_wgpu.so)
WGPU_LIBS := -L$(abspath $(WGPU))/lib -l$(if $(OWN_WGPU),spool_wgpu,wgpu_native)
WGPU_PATH := -Wl,-rpath,$(abspath $(WGPU))/lib
WEBGPU_DRIVER := $(wildcard tensor/drivers/webgpu*.c)
SOURCES += $(WEBGPU_DRIVER) $(wildcard kernels/webgpu/*.c kernels/webgpu/*/*.c) shaders
$(WEBGPU_SWITCHED) $(WEBGPU_DRIVER:%=$(BUILD)/obj/%.o): C_FLAGS += -DSPOOL_WEBGPU -isystem $(WGPU)/include
endif

# Switching it on or off recompiles only these.
$(shell mkdir -p $(BUILD); echo '$(WGPU)' | cmp -s - $(BUILD)/wgpu || echo '$(WGPU)' >$(BUILD)/wgpu)
$(WEBGPU_SWITCHED) $(WEBGPU_DRIVER:%=$(BUILD)/obj/%.o): $(BUILD)/wgpu

$(BUILD)/obj/shaders.o: $(wildcard kernels/webgpu/*.wgsl kernels/webgpu/*/*.wgsl) packaging/embed.awk
	@mkdir -p $(@D)
	awk -f packaging/embed.awk $(filter %.wgsl,$^) | $(CC) $(C_FLAGS) -x c -c - -o $@

$(BUILD)/tests/kernels/webgpu/examples_test: | $$(addprefix $(BUILD)/,$$(filter sudoku text lm gpt2 images,$$(PROGRAMS)))
