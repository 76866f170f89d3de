# awk -f compatible.awk TODAY RELEASED: prints each released declaration that today's lack, and then fails. A struct or
# an enum may have grown at its end, which takes a new SOVERSION in the Makefile.
NR == FNR {
    today[$0] = 1
    if (/^typedef (struct|enum) \{/) by_name[$NF] = $0
    next
}
$0 in today { next }
{
    start = $0
    if (sub(/ \} [a-z0-9_]+;$/, "", start) && index(by_name[$NF], start) == 1) next
    print
    changed = 1
}
END { exit changed }
