// Command-line flags from a table, which also gives the --help text.
#ifndef EXAMPLES_FLAGS_H
#define EXAMPLES_FLAGS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#define FLAG_LIST_CAPACITY 4096

typedef struct {
    const char *items[FLAG_LIST_CAPACITY];  // borrowed from argv
    int count;
} flag_list;

// One flag. Set exactly one of the pointers; what it points at beforehand is the default.
typedef struct {
    const char *name;   // "--steps"
    const char *value;  // how --help calls the value: "N", or for a choice all its words: "small|large"
    const char *help;
    bool *on;           // takes no value
    int64_t *integer;   // from min to max
    double *real;       // from min to max
    int *choice;        // the index of the word in `value`
    const char **text;  // any text
    flag_list *list;    // any text; may be repeated
    double min, max;    // a default outside them means "not given", and --help leaves it out
} flag;

typedef struct {
    const char *name;     // "sudoku train"
    const char *usage;    // what follows the name in the usage line
    const char *summary;  // a sentence or a paragraph
    const flag *flags;    // ends with {0}
    flag_list *operands;  // takes the arguments that are no flags; NULL refuses them
} flag_command;

typedef enum { FLAGS_OK, FLAGS_HELP, FLAGS_ERROR } flag_result;

#define FLAG_ERROR_SIZE 256

// Reads argv[1] onwards: "--name value", "--name=value", operands, and "--" before operands that start with a dash.
// Prints nothing. Lists are emptied first, so a program may parse again after a flag has changed its defaults.
flag_result flags_parse(const flag_command *command, int argc, char **argv, char error[FLAG_ERROR_SIZE]);

void flags_print_help(const flag_command *command, FILE *out);

// Parses, and prints the help or the error if there is one. True if the program should go on; if not, it should
// exit with *status: 0 after --help, 2 after an error.
bool flags_read(const flag_command *command, int argc, char **argv, int *status);

// Prints a problem that the table cannot express (two flags that exclude each other, say). Returns the exit status, 2.
int flags_refuse(const flag_command *command, const char *problem);

#endif
