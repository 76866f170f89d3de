# awk -f embed.awk FILE.wgsl...: prints the C that defines spk_wgsl_files.
BEGIN { print "const char *const spk_wgsl_files[] = {" }
FNR == 1 {
    name = FILENAME
    gsub(/.*\/|\.wgsl$/, "", name)
    printf "%s\"%s\",\n", NR == 1 ? "" : ",", name
}
{
    sub(/ *\/\/.*/, "")
    gsub(/"/, "\\\"")
    printf "\"%s\\n\"\n", $0
}
END { print ", 0};" }
