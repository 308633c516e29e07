#!/bin/bash
shop order apple 3
