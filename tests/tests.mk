# make test, fuzz and coverage.

# One program a suite: tests/tensor/scope_test.c becomes build/tests/tensor/scope_test.
SUITES := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*/*_test.c tests/*/*/*_test.c))
SUITES := $(filter-out $(if $(SANITIZE)$(filter emulated --coverage,$(CUDA) $(CFLAGS)),%/huge_test),$(SUITES))  # it would take minutes there
SUITES := $(filter-out $(if $(TOKENIZER_LIBS),,%/gpt2_test %/lm_test),$(SUITES))
SUITES := $(filter-out $(if $(ZLIB_LIBS),,%/images_test),$(SUITES))
SUITES := $(filter-out $(if $(HAS_LIBZIP),,%/npz_test),$(SUITES))
SUITES := $(filter-out $(if $(LINK_CFLAGS),,%/jobs_test),$(SUITES))
SUITES := $(filter-out $(if $(WGPU),,$(BUILD)/tests/kernels/webgpu/%),$(SUITES))
$(BUILD)/obj/tests/kernels/webgpu/%.o: C_FLAGS += -isystem $(WGPU)/include
$(BUILD)/tests/examples/jobs_test: | $(BUILD)/rank
$(BUILD)/libsupport.a: $(call objects,$(wildcard tests/support/*.c))
	@rm -f $@
	@$(AR) rcs $@ $^
$(filter $(BUILD)/tests/examples/%,$(SUITES)): $(CLI) | $(addprefix $(BUILD)/,sudoku text first custom_op classify pinn)
$(filter $(BUILD)/tests/examples/sudoku/%,$(SUITES)): $(filter-out %/main.c.o,$(SUDOKU))
$(BUILD)/tests/examples/text_test: $(filter-out %/main.c.o,$(TEXT))
$(SUITES): $(BUILD)/%: $(BUILD)/obj/%.c.o $(BUILD)/libsupport.a $(BUILD)/libspool.a
	@mkdir -p $(@D)
	$(CC) $(SANITIZERS) $(LDFLAGS) $(filter %.o,$^) $(filter %.a,$^) $(LIBS) $(CHECK_LIBS) -o $@

# The test of bad pointers calls whatever spool.h declares.
$(BUILD)/declarations: $(HEADERS) tests/api/declarations.awk
	$(CC) -E $(BUILD)/include/spool.h | awk -f tests/api/declarations.awk >$@
$(BUILD)/obj/calls.o: $(BUILD)/declarations tests/api/calls.awk tests/api/calls.h $(BUILD)/configuration
	awk -f tests/api/calls.awk $< | $(CC) $(C_FLAGS) -O0 -w $(INCLUDES) -x c -c - -o $@
$(BUILD)/tests/api/pointers_test: $(BUILD)/obj/calls.o

suites: $(SUITES)

list-suites:
	@printf '%s\n' $(SUITES)

test: $(SUITES)
	@SPOOL_BUILD=$(BUILD) sh tests/run $(SUITES)

# libFuzzer's targets. clang builds the parsers into each, and the rest comes from the library as it is.
FUZZ_SECONDS ?= 60
FUZZ_CORPUS ?= $(BUILD)/fuzz/corpus
FUZZERS := safetensors shards npy npz puzzles $(if $(TOKENIZER_LIBS),tokenizer)
$(BUILD)/fuzz/safetensors: nn/formats/safetensors_read.c nn/formats/tensor_file.c nn/formats/archive.c tensor/view.c
$(BUILD)/fuzz/npy: nn/formats/npy.c nn/formats/tensor_file.c tensor/view.c
$(BUILD)/fuzz/shards: nn/formats/shards.c nn/formats/safetensors_read.c nn/formats/archive.c
$(BUILD)/fuzz/npz: $(patsubst %,nn/formats/%.c,npz zip_file npy tensor_file safetensors_read archive) tensor/view.c
$(BUILD)/fuzz/puzzles: examples/cli/input.c $(wildcard $(patsubst %,examples/sudoku/%.c,reader/* puzzles/*))
$(BUILD)/fuzz/tokenizer: examples/cli/input.c $(patsubst %,examples/lm/%.c,config gpt2 llama projection rope) \
                         $(wildcard examples/huggingface/*.c)
$(FUZZERS:%=$(BUILD)/fuzz/%): $(BUILD)/fuzz/%: tests/fuzz/%.c $(BUILD)/libspool.a
	@mkdir -p $(@D)
	clang -std=c11 -D_GNU_SOURCE -O1 -g $(WARNINGS) -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
	    $(DEPS_CFLAGS) $(LIBZIP_CFLAGS) $(TOKENIZER_CFLAGS) $(INCLUDES) $(filter %.c,$^) $(BUILD)/libspool.a $(LIBS) $(TOKENIZER_LIBS) -o $@

fuzz: $(FUZZERS:%=fuzz-%)
$(FUZZERS:%=fuzz-%): fuzz-%: $(BUILD)/fuzz/%
	tests/fuzz/run $< $(FUZZ_SECONDS) $(FUZZ_CORPUS)/$*

# One thread, as the counters are not atomic. gcov would complain in the tests of a full disk.
coverage:
	rm -f $$(find build-coverage -name '*.gcda' 2>/dev/null)
	OMP_NUM_THREADS=1 GCOV_ERROR_FILE=/dev/null $(MAKE) BUILD=build-coverage CUDA=0 NATIVE=1 LDFLAGS=--coverage \
	    KERNEL_OPTIMIZATION=-O1 CFLAGS='-O0 --coverage -fprofile-update=single' test
	@gcov --stdout $$(find build-coverage/obj -name '*.gcno' ! -path '*/tests/*') 2>/dev/null | awk -f tests/coverage.awk

.PHONY: suites list-suites test fuzz $(FUZZERS:%=fuzz-%) coverage
